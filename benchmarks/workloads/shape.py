"""Data movement. PyTorch writes into a tensor that it already has, as opreg does."""

from benchmarks.harness import Step, operator_step, uniform, workload


def permutation(name: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> None:
    @workload(name, "opreg")
    def _() -> Step:
        return operator_step("Transpose", uniform(*shape), axes=axes)

    @workload(name, "torch")
    def _() -> Step:
        import torch

        x = torch.from_numpy(uniform(*shape)).permute(axes)
        y = torch.empty(x.shape)
        return lambda: y.copy_(x)


permutation("transpose", (2048, 2048), (1, 0))
permutation("nchw_to_nhwc", (16, 64, 56, 56), (0, 2, 3, 1))


@workload("concat", "opreg")
def _() -> Step:
    return operator_step("Concat", *(uniform(16384, 64, seed=i) for i in range(4)), axis=1)


@workload("concat", "torch")
def _() -> Step:
    import torch

    parts = [torch.from_numpy(uniform(16384, 64, seed=i)) for i in range(4)]
    y = torch.cat(parts, 1)
    return lambda: torch.cat(parts, 1, out=y)


@workload("reflect_pad", "opreg")
def _() -> Step:
    return operator_step("PadImage", uniform(16, 64, 56, 56), pad=2, mode="reflect")


@workload("reflect_pad", "torch")
def _() -> Step:
    import torch

    x = torch.from_numpy(uniform(16, 64, 56, 56))
    y = torch.empty(16, 64, 60, 60)
    return lambda: torch.ops.aten.reflection_pad2d.out(x, [2, 2, 2, 2], out=y)
