from splash_attn.core.backend import Kernel


def fuses(problem):
    return True


def candidates(kernel, problem, chip):
    if kernel == Kernel.FUSED:
        return [(128, 128), (64, 128), (64, 64)]
    if kernel == Kernel.DKV:
        return [(64, 128), (32, 128), (32, 64), (16, 64)]
    return [(128, 128), (128, 64), (64, 64), (64, 32), (64, 16)]


def relative_cost(*a):
    return 1
