"""Running a launcher's steps at once on real tensors, to see what lies between the kernels."""

import torch

from attnsel.core.spec import dense_strides, dim_order


class Direct:
    """In the place of `kernels.program.Recorder`."""

    def __init__(self, device):
        self.device = device

    def empty(self, dtype, *shape):
        return torch.empty(shape, dtype=dtype, device=self.device)

    def empty_like(self, x):
        return x.new_empty_strided(x.shape, dense_strides(x.shape, dim_order(x.stride())))

    def launch(self, kernel, grid, *arguments, **keywords):
        kernel[tuple(grid)](*arguments, **keywords)

    def call(self, function, *arguments):
        function(*arguments)
