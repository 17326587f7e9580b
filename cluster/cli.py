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
    """Check a running cluster's workers and links, and whether this host can run a model."""
    from baton.cluster.doctor import examine

    settings = _settings(config, assignments, model=model, random_weights=random_weights or None)
    if not examine(settings, _remote(address, ca_file), expected=address != DEFAULT_ADDRESS):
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
        app(prog_name="clusterctl")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
