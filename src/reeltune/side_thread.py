"""A thread for light tensor work beside a model's computation."""

from concurrent.futures import ThreadPoolExecutor


def side_thread(name: str) -> ThreadPoolExecutor:
    """One thread whose tensor operations start no OpenMP team of their own.

    A second team outnumbers the cores. OpenMP's workers then sleep between operations instead of
    spinning, which slows a CPU model by half even while the side thread is idle.
    """
    import torch

    def work_alone() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(1)

    usual, thread = torch.get_num_threads(), ThreadPoolExecutor(1, name)
    thread.submit(work_alone).result()
    torch.set_num_threads(usual)  # it is also the default for threads to come
    return thread
