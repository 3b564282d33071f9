import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from surecall.engines.local.threads import limit_torch_threads
from tests.engines.local.tiny_engines import create_engine


def test_a_thread_limit_affects_only_the_calling_thread_and_is_undone():
    original_count = torch.get_num_threads()
    with limit_torch_threads(original_count + 1), ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == original_count
        assert torch.get_num_threads() == original_count + 1
    assert torch.get_num_threads() == original_count


@pytest.mark.skipif(sys.platform != "linux", reason="lists the threads in /proc")
def test_loading_a_model_leaves_no_openmp_workers_on_the_loading_thread():
    def start_workers_and_load():
        with limit_torch_threads(2):
            earlier_thread_ids = set(os.listdir("/proc/self/task"))
            torch.ones(2**20).sum()
            worker_ids = set(os.listdir("/proc/self/task")) - earlier_thread_ids
            assert worker_ids
            create_engine()
            time.sleep(0.1)  # a joined thread leaves /proc slightly later
            assert worker_ids.isdisjoint(os.listdir("/proc/self/task"))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(start_workers_and_load).result()
