"""The gRPC service that carries `messages` between routers and workers, as MessagePack.

Every call carries the cluster's secret in its metadata, and a worker refuses any other caller.
"""

from msgspec import msgpack

from baton.protocol.messages import Command, Inspection, Update

SERVICE = "baton.internal.Worker"
ATTACH = "Attach"  # stream of list[Command] -> stream of list[Update]
INSPECT = "Inspect"  # empty bytes -> Inspection
SECRET_KEY = "baton-secret"
WORKER_ID_KEY = "baton-worker"  # an address may be reused, so callers name the incarnation

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 1 << 28),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
]

encode = msgpack.encode
decode_commands = msgpack.Decoder(list[Command]).decode
decode_updates = msgpack.Decoder(list[Update]).decode
decode_inspection = msgpack.Decoder(Inspection).decode
