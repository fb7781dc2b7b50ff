"""One worker of `test_sharded.py`: `sharded_worker.py FOLDER [stop|exit]` checks each saved plan against its bits."""

import os
import sys
import time
from pathlib import Path

sys.modules["torch_geometric"] = None

import safetensors.torch  # noqa: E402
import torch  # noqa: E402

import edgefuse  # noqa: E402
from edgefuse.core.trees import tensors_in  # noqa: E402

folder, *fault = sys.argv[1:]
rank = int(os.environ["RANK"])
torch.set_num_threads(1 + rank % 2)
for case in sorted(Path(folder).iterdir()):
    expected = safetensors.torch.load_file(case / "expected")
    x = expected.pop("x")
    for share in (edgefuse.load_plan(case / "shares", timeout=5), edgefuse.load_plan(case / "plan").shard()):
        for _ in range(2):
            out = share(x[share.input_rows])
            whole = tensors_in(share.gather(out))
            assert all(torch.equal(each, expected[str(at)]) for at, each in enumerate(whole)), case.name
        assert torch.equal(tensors_in(out)[0], whole[0][tensors_in(share.output_rows)[0]])
    print(case.name, len(share.input_rows))

share = edgefuse.load_plan(case / "shares", timeout=2)
if rank == 1:
    time.sleep(60 * (fault == ["stop"]))
    os._exit(0)
for _ in range(2):
    try:
        share(x[share.input_rows])
    except ConnectionError as error:
        print(error, flush=True)
os._exit(0)
