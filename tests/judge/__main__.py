"""Records the files under `routes/` again. TUNE_TEST_AITER must name a checkout of AITER.

python -m tests.judge [SERVER] [TARGET] [DEPLOYMENT ...]
"""

import itertools
import sys
import tempfile

from tests import judge
from tests.judge import calls
from tests.judge.deployments import UNBUILDABLE


def _chosen(names):
    return [name for name in names if name in sys.argv] or list(names)


for server, target in itertools.product(_chosen(judge.SERVERS), _chosen(judge.TARGETS)):
    names = [n for n in _chosen(judge.DEPLOYMENTS) if (server, target, n) not in UNBUILDABLE]
    with tempfile.TemporaryDirectory() as folder:
        deployments = [judge.DEPLOYMENTS[name] for name in names]
        found = judge.run(server, target, deployments, folder, aiter=True)
    calls.save(server, target, dict(zip(names, found, strict=True)))
