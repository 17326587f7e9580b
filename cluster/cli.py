"""`clusterctl`. Each command imports what it needs when it runs, so that all of them start fast."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from baton.protocol.errors import UserError

if TYPE_CHECKING:
    from baton.cluster.remote import Remote
    from baton.protocol.settings import Settings

app = typer.Typer(
    help="Serve a language model from pools of prefill and decode workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
node = typer.Typer(help="Probes and hooks for a Ray node that runs workers.", no_args_is_help=True)
app.add_typer(node, name="node")

DEFAULT_ADDRESS = "127.0.0.1:50051"

Address = Annotated[str, Option(envvar="BATON_ADDRESS", help="A router's HOST:GRPC_PORT.")]
CaFile = Annotated[
    Path | None, Option(envvar="BATON_CA_FILE", help="Use TLS, and trust this PEM certificate.")
]
Model = Annotated[str | None, Option(help="A hub name, NAME@REVISION, or a folder.")]
RandomWeights = Annotated[bool, Option("--random-weights", help="Load the model's shape only.")]
Prefill = Annotated[int | None, Option(min=0, max=1 << 20, help="Prefill workers.")]
Decode = Annotated[int | None, Option(min=0, max=1 << 20, help="Decode workers.")]
Host = Annotated[str | None, Option(help="Listen here.  [default: 127.0.0.1]")]
HttpPort = Annotated[int | None, Option(help="[default: 8000]")]
GrpcPort = Annotated[int | None, Option(help="[default: 50051]")]
RayAddress = Annotated[str | None, Option(help="Join this Ray cluster instead of starting one.")]
RedisUrl = Annotated[str | None, Option(help="Keep the cluster's state in this Redis.")]
Config = Annotated[Path | None, Option(help="A YAML file of settings.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any one setting.")]
Wait = Annotated[bool, Option(help="Show progress until it is done.")]
Timeout = Annotated[float, Option(min=0, help="Seconds to wait. The change itself goes on.")]


def _settings(config: Path | None, assignments: list[str] | None, **flags: Any) -> "Settings":
    from baton.cluster.config import load_settings

    return load_settings(config, os.environ, flags, assignments or [])


def _remote(address: str, ca_file: Path | None) -> "Remote":
    from baton.cluster.remote import Remote

    return Remote(address, ca_file)


@app.command()
def serve(
    model: Model = None,
    prefill: Prefill = None,
    decode: Decode = None,
    host: Host = None,
    http_port: HttpPort = None,
    grpc_port: GrpcPort = None,
    random_weights: RandomWeights = False,
    ray_address: RayAddress = None,
    redis_url: RedisUrl = None,
    config: Config = None,
    assignments: Set = None,
    demo: Annotated[str | None, Option(metavar="PROMPT", help="Answer this once ready.")] = None,
) -> None:
    """Run a whole cluster in the foreground. Ctrl-C drains it."""
    settings = _settings(
        config,
        assignments,
        model=model,
        prefill=prefill,
        decode=decode,
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        random_weights=random_weights or None,
        ray_address=ray_address,
        redis_url=redis_url,
    )
    from baton.cluster.serve import Server

    Server(settings, router=True, controller=True).run(demo)


@app.command()
def generate(
    prompt: str,
    max_tokens: Annotated[int, Option(min=1, max=1 << 30)] = 128,
    temperature: Annotated[float, Option(min=0)] = 0.0,
    chat: Annotated[bool, Option(help="Send PROMPT as a user's message.")] = False,
    address: Address = DEFAULT_ADDRESS,
    ca_file: CaFile = None,
) -> None:
    """Stream a completion of PROMPT."""
    _remote(address, ca_file).generate(prompt, max_tokens, temperature, chat=chat)


@app.command()
def status(
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
    address: Address = DEFAULT_ADDRESS,
    ca_file: CaFile = None,
) -> None:
    """Show the pools and their workers."""
    _remote(address, ca_file).show_status(as_json=as_json, watch=watch)


@app.command()
def scale(
    prefill: Prefill = None,
    decode: Decode = None,
    auto: Annotated[bool, Option("--auto", help="Resume the autoscaler.")] = False,
    wait: Wait = False,
    timeout: Timeout = 900,
    address: Address = DEFAULT_ADDRESS,
    ca_file: CaFile = None,
) -> None:
    """Resize the pools. This pauses the autoscaler, if there is one."""
    if prefill is None and decode is None and not auto:
        raise UserError("Give --prefill N, --decode N or --auto.")
    _remote(address, ca_file).scale(prefill, decode, auto=auto, wait=wait, timeout_s=timeout)


@app.command()
def drain(
    worker: Annotated[str, Argument(help="Its id, or a unique start of it.")],
    wait: Wait = True,
    timeout: Timeout = 900,
    address: Address = DEFAULT_ADDRESS,
    ca_file: CaFile = None,
) -> None:
    """Move a worker's requests to the others, and replace it."""
    _remote(address, ca_file).drain(worker, wait=wait, timeout_s=timeout)


@app.command()
def restart(
    wait: Wait = True,
    timeout: Timeout = 3600,
    address: Address = DEFAULT_ADDRESS,
    ca_file: CaFile = None,
) -> None:
    """Replace every worker, one at a time."""
    _remote(address, ca_file).restart(wait=wait, timeout_s=timeout)


@app.command()
def doctor(
    model: Model = None,
    random_weights: RandomWeights = False,
    config: Config = None,
    assignments: Set = None,
    address: Address = DEFAULT_ADDRESS,
    ca_file: CaFile = None,
) -> None:
    """Check a cluster's workers and links, or this host."""
    from baton.cluster.doctor import examine

    settings = _settings(config, assignments, model=model, random_weights=random_weights or None)
    if not examine(settings, _remote(address, ca_file), expected=address != DEFAULT_ADDRESS):
        raise typer.Exit(1)


Workload = Annotated[
    list[str],
    Argument(
        help="One of: fixed [prompt=N] [output=N] [clients=N] [requests=N] | poisson rate=R "
        "[seconds=S] [prompt=N] [output=N] [seed=N] | trace path=FILE [speed=X] [seconds=S] "
        "[shrink=N]. A length can also be lognormal:MEDIAN:SIGMA:MIN:MAX."
    ),
]
FirstToken = Annotated[float, Option(help="Target: seconds to the first token.")]
Gap = Annotated[float, Option(help="Target: seconds for a request's 99th-percentile gap.")]
Stall = Annotated[
    float | None, Option(help="Target: its longest gap.  [default: 0.1, or 4 x --gap if more]")
]
Share = Annotated[float, Option(help="The part of the requests that must meet the targets.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
PlotFile = Annotated[Path | None, Option(help="Draw the result in this PNG, SVG or PDF file.")]


@app.command()
def bench(
    workload: Workload,
    search: Annotated[
        bool, Option("--search", help="Find the highest rate that meets the targets.")
    ] = False,
    first_token: FirstToken = 2.0,
    gap: Gap = 0.015,
    stall: Stall = None,
    share: Share = 0.9,
    as_json: Json = False,
    plot: PlotFile = None,
    url: Annotated[str | None, Option(help="Use this OpenAI endpoint instead of gRPC.")] = None,
    model: Annotated[str | None, Option(help="The model at --url, if it has several.")] = None,
    key_env: Annotated[
        str | None, Option(help="The variable that holds the key. gRPC defaults to BATON_API_KEY.")
    ] = None,
    vocab_size: Annotated[
        int, Option(min=128, max=1 << 31, help="Prompts use token ids below this.")
    ] = 32_000,
    timeout: Annotated[float, Option(min=0, help="Seconds for one request.")] = 600,
    address: Address = DEFAULT_ADDRESS,
    ca_file: CaFile = None,
) -> None:
    """Measure a running server under a workload."""
    from baton.cluster.bench.command import Bench
    from baton.cluster.bench.endpoints import open_grpc, open_http
    from baton.cluster.bench.outcome import Targets

    key = os.environ.get(key_env) if key_env else None
    if key_env and not key:
        raise UserError("--key-env must name an environment variable that is set.")
    server = open_http(url, model, key, ca_file) if url else open_grpc(address, key, ca_file)
    targets = Targets.of(first_token, gap, stall, share)
    if not Bench(workload, targets, vocab_size, timeout, search).run(server, plot, as_json=as_json):
        raise typer.Exit(1)


@app.command()
def profile(address: Address = DEFAULT_ADDRESS, ca_file: CaFile = None) -> None:
    """Print what a running cluster has measured of its hardware, for `plan`."""
    from baton.cluster.bench.report import print_json
    from baton.cluster.plan.profile import fetch_profile

    print_json(fetch_profile(_remote(address, ca_file)))


@app.command()
def plan(
    workload: Workload,
    profile: Annotated[
        Path | None, Option(help="From `clusterctl profile`. By default, ask the cluster.")
    ] = None,
    prefill: Prefill = None,
    decode: Annotated[
        int | None, Option(min=1, max=1024, help="Predict for these pools instead of searching.")
    ] = None,
    max_workers: Annotated[int, Option(min=1, max=1024, help="Search no further.")] = 64,
    window: Annotated[
        float, Option(min=1, help="Simulate only the busiest stretches of this many seconds.")
    ] = 180,
    first_token: Annotated[float | None, Option(help="[default: targets.first_token_s]")] = None,
    gap: Annotated[float | None, Option(help="[default: targets.gap_s]")] = None,
    stall: Stall = None,
    share: Share = 0.9,
    as_json: Json = False,
    plot: PlotFile = None,
    config: Config = None,
    assignments: Set = None,
    address: Address = DEFAULT_ADDRESS,
    ca_file: CaFile = None,
) -> None:
    """Recommend pool sizes for a workload, by simulating it."""
    from baton.cluster.bench.outcome import Targets
    from baton.cluster.plan.command import Plan
    from baton.cluster.plan.profile import fetch_profile, read_profile
    from baton.cluster.plan.replay import Pools

    if prefill is not None and decode is None:
        raise UserError("--prefill needs --decode.")
    settings = _settings(config, assignments, prefill=prefill)
    first_token = settings.targets.first_token_s if first_token is None else first_token
    targets = Targets.of(first_token, settings.targets.gap_s if gap is None else gap, stall, share)
    measured = read_profile(profile) if profile else fetch_profile(_remote(address, ca_file))
    pools = Pools(prefill or 0, decode) if decode else None
    planned = Plan(workload, measured, settings, targets, window)
    if not planned.run(pools, max_workers, plot, as_json=as_json):
        raise typer.Exit(1)


@app.command()
def router(
    host: Host = None,
    http_port: HttpPort = None,
    grpc_port: GrpcPort = None,
    redis_url: RedisUrl = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Run one more router for the cluster in Redis."""
    from baton.cluster.serve import Server

    flags = {"host": host, "http_port": http_port, "grpc_port": grpc_port, "redis_url": redis_url}
    Server(_settings(config, assignments, **flags), router=True, controller=False).run()


@app.command()
def controller(
    model: Model = None,
    ray_address: RayAddress = None,
    redis_url: RedisUrl = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Run the controller alone. Workers on an external Ray outlive it."""
    from baton.cluster.serve import Server

    flags = {"model": model, "ray_address": ray_address, "redis_url": redis_url}
    Server(_settings(config, assignments, **flags), router=False, controller=True).run()


NodePath = Annotated[Path, Option(envvar="BATON_NODE__FOLDER", help="The setting node.folder.")]


@node.command("ready")
def node_ready(folder: NodePath) -> None:
    """Succeed if a worker on this node is serving."""
    from baton.cluster.node import NodeFolder

    NodeFolder(folder).check_ready()


@node.command("drain")
def node_drain(
    folder: NodePath,
    handover: Annotated[
        float, Option(min=0, help="Seconds that workers serve on while replacements load.")
    ] = 120,
) -> None:
    """Empty this node before it stops, and keep replacements off it. Needs no Ray head."""
    from baton.cluster.node import NodeFolder

    NodeFolder(folder).drain(handover)


def main() -> None:
    try:
        if any(0xD800 <= ord(letter) < 0xE000 for letter in "".join(sys.argv[1:])):
            raise UserError("An argument is not UTF-8 text.")
        app(prog_name="clusterctl")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
