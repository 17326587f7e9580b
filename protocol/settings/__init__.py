"""Every setting, checked before anything starts."""

from baton.protocol.settings.cluster import ClusterSettings
from baton.protocol.settings.router import RouterSettings
from baton.protocol.settings.worker import WorkerSettings


class Settings(WorkerSettings, RouterSettings, ClusterSettings):
    pass
