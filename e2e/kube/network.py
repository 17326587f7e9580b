"""The pods' network: a namespace each, names, and NetworkPolicies. Nothing has a route out."""

import socket

from e2e.cluster import wait_for
from tests.deploy.control_plane import SERVICE_RANGE
from tests.deploy.programs import run

NODE_IP = "10.244.0.1"


def matches(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert all(expression["operator"] == "In" for expression in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(expression["key"]) in expression["values"] for expression in expressions
    )


class Network:
    def __init__(self, folder):
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "this must run in new network, mount and PID namespaces"
        run("mount", "-t", "tmpfs", "tmpfs", "/run")
        _ip("link set lo up", f"addr add {NODE_IP}/32 dev lo")
        _ip(f"route add {SERVICE_RANGE} dev lo src {NODE_IP}")
        run("tee", "/proc/sys/net/ipv4/ip_forward", stdin="1")
        self.hosts = folder / "hosts"
        self.hosts.touch()
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self._pods = 0
        self._rules = None
        self._known = set()

    def add_pod(self, name):
        self._pods += 1
        address, link = f"10.244.0.{self._pods + 1}", f"pod{self._pods}"
        _ip(
            f"netns add {name}",
            f"link add {link} type veth peer name eth0 netns {name}",
            f"addr add {NODE_IP}/32 dev {link}",
            f"link set {link} up",
            f"route add {address}/32 dev {link}",
        )
        _ip(
            "link set lo up",
            f"addr add {address}/32 dev eth0",
            "link set eth0 up",
            f"route add {NODE_IP}/32 dev eth0",
            f"route add 10.0.0.0/8 via {NODE_IP}",
            inside=name,
        )
        return address

    def await_pod(self, address):
        """Wait until its name and its policies are in force."""
        wait_for(lambda: address in self._known, f"the rules for {address}")

    def remove_pod(self, name):
        _ip("link del eth0", inside=name)
        _ip(f"netns del {name}")

    def enter(self, pod):
        return ["nsenter", f"--net=/run/netns/{pod}"] if pod else []

    def publish(self, port, loopback_port, pod=None):
        """Let pods reach a server that listens on loopback only, in a pod or on the node."""
        rules = f"""table ip publish {{ chain arriving {{
            type nat hook prerouting priority -150
            fib daddr type local tcp dport {port} dnat to 127.0.0.1:{loopback_port}
        }}; }}"""
        run(*self.enter(pod), "tee", "/proc/sys/net/ipv4/conf/all/route_localnet", stdin="1")
        run(*self.enter(pod), "nft", "-f", "-", stdin=rules)

    def update(self, pods, services, policies):
        pods = [pod for pod in pods if "podIP" in pod["status"]]
        self._write_hosts(pods, services)
        rules = "\n".join(rule for pod in pods for rule in _ingress(pod, pods, policies))
        if rules != self._rules:
            self._rules = rules
            script = f"""add table ip pods; flush table ip pods
                table ip pods {{ chain passing {{
                    type filter hook forward priority 0
                    ct state established,related accept
                    {rules}
                }}; }}"""
            run("nft", "-f", "-", stdin=script)
        self._known = {pod["status"]["podIP"] for pod in pods}

    def _write_hosts(self, pods, services):
        lines = ["127.0.0.1 localhost", f"{NODE_IP} kubernetes.default"]
        lines += [f"{pod['status']['podIP']} {pod['metadata']['name']}" for pod in pods]
        for service in services:
            name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
            address = service["spec"]["clusterIP"]
            lines.append(f"{address} {name} {name}.{namespace}.svc.cluster.local")
        with self.hosts.open("r+") as file:  # it is mounted, so it must stay one file, never empty
            file.write("\n".join(lines).ljust(8191, "\n") + "\n")


def _ingress(pod, pods, policies):
    """The rules for traffic between pods. As in Kubernetes, the node itself reaches them all."""
    namespace, address = pod["metadata"]["namespace"], pod["status"]["podIP"]
    own = [
        policy["spec"]
        for policy in policies
        if _select(policy["spec"]["podSelector"], policy["metadata"]["namespace"], [pod])
    ]
    for rule in (rule for policy in own for rule in policy["ingress"]):
        sources = {ip for peer in rule.get("from", ()) for ip in _peers(peer, namespace, pods)}
        ports = [f"{p['port']}-{p.get('endPort', p['port'])}" for p in rule.get("ports", ())]
        if sources or "from" not in rule:
            source = f"ip saddr {{ {', '.join(sorted(sources))} }}" if sources else ""
            port = f"tcp dport {{ {', '.join(ports)} }}" if ports else ""
            yield f"ip daddr {address} {source} {port} accept"
    if own:
        yield f"ip daddr {address} meta l4proto tcp reject with tcp reset"
        yield f"ip daddr {address} drop"


def _peers(peer, namespace, pods):
    if selector := peer.get("namespaceSelector"):
        namespace = selector["matchLabels"]["kubernetes.io/metadata.name"]
    return _select(peer.get("podSelector", {}), namespace, pods)


def _select(selector, namespace, pods):
    return [
        pod["status"]["podIP"]
        for pod in pods
        if pod["metadata"]["namespace"] == namespace
        and matches(selector, pod["metadata"].get("labels", {}))
    ]


def _ip(*commands, inside=None):
    run("ip", *(["-netns", inside] if inside else []), "-batch", "-", stdin="\n".join(commands))
