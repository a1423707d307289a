"""DDP, FSDP2 and diffusers' context parallelism, on local gloo processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import two_ranks
from support import run_python

pytest.importorskip("triton")


@pytest.mark.parametrize("ranks", two_ranks.CASES)
def test_every_rank_gets_the_results_of_one_process(ranks, tmp_path):
    def start(rank):
        arguments = (two_ranks.__file__, rank, ranks, (tmp_path / "store").as_uri())
        return run_python(*arguments, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

    with ThreadPoolExecutor(ranks) as pool:
        for result in pool.map(start, range(ranks)):
            expected = [two_ranks.label(case) for case in two_ranks.CASES[ranks]]
            passed = [line for line in result.stdout.splitlines() if line in expected]
            assert passed == expected, result.stderr[-9000:]
