"""Writes the chart's values.schema.json: `python -m deploy.values_schema`.

The schema of `settings` comes from Baton's own, so Helm refuses a bad one before any pod starts.
"""

import json
from pathlib import Path
from typing import Any

from baton.protocol.settings import Settings

PATH = Path(__file__).parent / "helm" / "values.schema.json"

# The chart sets these itself, from other values.
CHART_SETTINGS = {
    *("model", "prefill", "decode", "cluster_name", "ray_address", "redis_url", "redis_password"),
    *("host", "http_port", "grpc_port", "access", "node", "engine.device", "transfer.backend"),
    *(f"placement.{name}" for name in ("share_gpu", "prefill_resources", "decode_resources")),
}

Schema = dict[str, Any]


def some_of(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def table(**properties: Schema) -> Schema:
    return some_of(**properties) | {"required": list(properties)}


def count(least: int, most: int = 1024) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def text(pattern: str = "") -> Schema:
    return {"type": "string"} | ({"pattern": f"^({pattern})$"} if pattern else {})


def mapping(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def settings(schema: Schema, sections: dict[str, Schema], prefix: str = "") -> Schema:
    """Pydantic's schema, with its sections in place and without its prose."""
    schema = sections[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    kept = {
        k: v for k, v in schema.items() if k not in ("title", "description", "default", "$defs")
    }
    if "off" in kept.get("enum", ()):  # YAML reads a bare `off` as false
        return {"enum": [*kept["enum"], False]}
    if "properties" in kept:
        kept["properties"] = {
            name: settings(field, sections, f"{prefix}{name}.")
            for name, field in kept["properties"].items()
            if prefix + name not in CHART_SETTINGS
        }
    return kept


def values() -> Schema:
    flag, anything = {"type": "boolean"}, {"type": "object"}
    objects = {"type": "array", "items": anything}
    name = text(r"|[a-z0-9][-.a-z0-9]*")
    size = text(r"[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)")
    amounts = mapping({"type": ["string", "number"], "pattern": r"^[0-9.]+([mkMGT]|[KMGT]i)?$"})
    resources = some_of(requests=amounts, limits=amounts, claims=objects)
    variables = mapping(text()) | {"propertyNames": text("[A-Za-z_][A-Za-z0-9_]*")}
    secret = table(existingSecret=name)
    pods: dict[str, Schema] = {
        "perPod": count(1, 64),
        "minPods": count(0),
        "maxPods": count(1),
        "resources": resources,
        "sharedMemory": size,
        "nodeSelector": mapping(text()),
        "affinity": anything,
        "tolerations": objects,
    }
    own = Settings.model_json_schema()
    schema = table(
        image=table(
            repository=text(r"\S+"),
            tag=text(r"\S*"),
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            pullSecrets={"type": "array", "items": name},
        ),
        model=table(
            name=text(r"/cache/.+|[\w.-]+(/[\w.-]+)?"),
            revision=text("|[0-9a-f]{40}"),
            tokenSecret=name,
            cache=anything | {"maxProperties": 1},
        ),
        device={"enum": ["cuda", "cpu"]},
        pools=table(prefill=count(0), decode=count(1)),
        settings=settings(own, own["$defs"]),
        env=variables,
        workers=table(
            **pods,
            prefill=some_of(**pods),
            decode=some_of(**pods),
            idleSeconds=count(0, 86_400),
            handoverSeconds=count(0, 86_400),
            minAvailable=count(0),
        ),
        kvTransfer=table(
            backend=text(r"\w+"),
            env=variables,
            rdma=table(resources=amounts, annotations=mapping(text()), ipcLock=flag),
        ),
        router=table(
            replicas=count(1),
            resources=resources,
            service=table(
                type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
                annotations=mapping(text()),
            ),
        ),
        controller=table(resources=resources),
        head=table(resources=resources),
        nodeSelector=mapping(text()),
        tolerations=objects,
        redis=table(
            url=text(r"|rediss?://([\w.-]+@)?[\w.-]+:[0-9]{1,5}"),
            image=text(r"\S+"),
            storage=size,
            storageClass=name,
            resources=resources,
        ),
        secrets=table(apiKeys=secret, adminKey=secret, rayToken=secret, redis=secret),
        networkPolicy=table(enabled=flag, clients=objects, monitoring=objects),
        monitoring=table(
            enabled={"enum": ["auto", True, False]},
            labels=mapping(text()),
            slowLinkBytesPerSecond={"type": "number", "minimum": 0},
        ),
    )
    schema["properties"]["global"] = anything  # Helm adds it to a subchart's values
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | schema


def compact(value: Any, indent: str = "") -> str:
    """JSON with each small object on one line."""
    line = json.dumps(value)
    if not isinstance(value, dict) or len(line) <= 100:
        return line
    rows = (f"{indent}  {json.dumps(k)}: {compact(v, indent + '  ')}" for k, v in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


if __name__ == "__main__":
    PATH.write_text(compact(values()) + "\n")
