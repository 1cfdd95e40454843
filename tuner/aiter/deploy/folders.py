"""Earlier names."""

from tuner.aiter.deploy.sources import in_aiter
from tuner.export.deploy import DeployError as MisfitError
from tuner.export.deploy import digest

__all__ = ["MisfitError", "digest", "in_aiter"]
