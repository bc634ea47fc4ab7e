"""Check and time pipecompile on this machine's GPUs. It needs no network.

    python -m benchmarks.gpu
    python -m benchmarks.gpu llama --recipes bf16 --contenders eager ours --kernels
    python -m benchmarks.gpu --device cpu        # every part in miniature; no speed or memory target is judged

    tests       The models' tests on the device, and the tests that need a GPU.
    nccl        Two ranks train under both launches, and share the GPU if there is only one. What a connection costs.
    llama       A Llama of 1.2B parameters on one rank, beside the eager model and torch.compile.
    offload     A step with its activations held, offloaded and recomputed.
    pipelining  With several GPUs: the comparison with torch.distributed.pipelining.

Each part has its own process and time limit. Each result is printed, and appended to a file, as soon as it exists.
"""
