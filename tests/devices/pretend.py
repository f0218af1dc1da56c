"""A pretend GPU. It computes on the CPU, but its tensors say `cuda:0` or `mps:0` and fail where those would.

Where a tensor lives is a tag on its storage. A function mode answers for devices and moves tensors, and a dispatch mode
sees each kernel, refuses mixed devices, and tags the results.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.resources import files
from unittest.mock import patch

import torch
import yaml
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.generation.utils import DeferredStopCheck

HOST, DEVICE = "host", "device"
EITHER = "either"  # made from nothing inside a backward formula, which knows no pretend device to ask for
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # these take indices from the host
_MAY_MIX = {"copy_", "set_", "_pack_padded_sequence", "_has_compatible_shallow_copy_type"}


def _side(tensor):
    return getattr(tensor.untyped_storage(), "side", HOST)


def _real_tensors(values):
    """Every kernel comes through here several times, and torch's `tree_leaves` is slow."""
    if isinstance(values, Tensor):
        is_real = not isinstance(values, FakeTensor) and not values.is_meta and values.layout is torch.strided
        return [values] if is_real else []
    if isinstance(values, dict):
        values = list(values.values())
    return [tensor for value in values for tensor in _real_tensors(value)] if isinstance(values, list | tuple) else []


@cache
def _missing_on_mps():
    """The kernels that torch's own table has for the CPU and not for MPS."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def backends(entry):
        return " ".join(
            [*entry.get("dispatch", ()), *entries.get(entry.get("structured_delegate"), {}).get("dispatch", ())]
        )

    keys = {name: set(backends(entry).replace(",", " ").split()) for name, entry in entries.items()}
    served = {"MPS", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}
    missing = {name for name, own in keys.items() if {"CPU", "CUDA"} <= own and not own & served}
    return missing | {"cholesky_solve", "cholesky_inverse"}  # in the oldest torch that prunelab allows


class Accelerator:
    """Counts the bytes that it holds and that cross to or from it, and the calls of each kernel."""

    def __init__(self, kind, capacity=2**36):
        self.kind, self.device, self.capacity = kind, torch.device(kind, 0), capacity
        self.held = self.peak = self.bytes_in = self.bytes_out = 0
        self.kernels = Counter()
        self.ambient = HOST  # where a kernel with no inputs puts its result
        self.moving = False

    def tag(self, tensor, side):
        storage = tensor.untyped_storage()
        if side is DEVICE and self.kind == "mps" and tensor.dtype == torch.float64:
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        if side is DEVICE and _side(tensor) is not DEVICE:
            if self.held + storage.nbytes() > self.capacity:
                kind = torch.OutOfMemoryError if self.kind == "cuda" else RuntimeError
                raise kind("CUDA out of memory." if self.kind == "cuda" else "MPS backend out of memory")
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._free, storage.nbytes())
        storage.side = side

    def _free(self, size):
        self.held -= size

    def count_crossing(self, tensor, side):
        self.bytes_in += tensor.nbytes * (side is DEVICE)
        self.bytes_out += tensor.nbytes * (side is HOST)

    def copy_to(self, tensor, side, dtype):
        with torch._C.DisableTorchFunction(), patch.object(self, "moving", True):
            copy = tensor.detach().to(dtype, copy=True)
            self.count_crossing(copy, side)
            self.tag(copy, side)
        return copy

    def side_of(self, device):
        """None for the meta device."""
        kind = self.kind if isinstance(device, int) else torch.device(device).type
        return {self.kind: DEVICE, "cpu": HOST}.get(kind)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, accelerator, side, dtype):
        context.way_back = accelerator, _side(tensor), tensor.dtype
        return accelerator.copy_to(tensor, side, dtype)

    @staticmethod
    def backward(context, gradient):
        accelerator, side, dtype = context.way_back
        return accelerator.copy_to(gradient, side, dtype), None, None, None


class _Kernels(TorchDispatchMode):
    def __init__(self, accelerator):
        super().__init__()
        self.accelerator = accelerator

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        accelerator, name = self.accelerator, func._schema.name.partition("::")[2]
        with torch._C.DisableTorchFunction():
            if accelerator.moving:
                return func(*args, **kwargs or {})
            inputs = _real_tensors((args, kwargs))
            sides = {_side(tensor) for tensor in inputs}
            if DEVICE in sides:
                self._check(func, name, args, inputs)
            if name == "copy_" and sides == {HOST, DEVICE}:
                accelerator.count_crossing(args[0], _side(args[0]))
            made_here = name == "lift_fresh" or not inputs
            side = accelerator.ambient if made_here else next(s for s in (DEVICE, HOST, EITHER) if s in sides)
            result = func(*args, **kwargs or {})
            given = set() if made_here else {t.untyped_storage()._cdata for t in inputs if _side(t) is not EITHER}
            for tensor in _real_tensors(result):
                if tensor.untyped_storage()._cdata not in given:
                    is_batch_sizes = name == "_pack_padded_sequence" and tensor is result[1]
                    accelerator.tag(tensor, HOST if is_batch_sizes else side)
            return result

    def _check(self, func, name, args, inputs):
        accelerator = self.accelerator
        accelerator.kernels[name] += 1
        if accelerator.kind == "mps" and f"{name}.{func._schema.overload_name}".rstrip(".") in _missing_on_mps():
            raise NotImplementedError(f"The operator '{func}' is not currently implemented for the MPS device.")
        if name in _INDEXING and _side(args[0]) is DEVICE:
            inputs = _real_tensors(args[2:])
        written = _real_tensors(args[0]) if func._schema.is_mutable else []
        strays = [t for t in inputs if _side(t) is HOST and (t.ndim or any(t is each for each in written))]
        if strays and name not in _MAY_MIX:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {func} found {accelerator.device} and cpu!"
            )


class _Placement(TorchFunctionMode):
    def __init__(self, accelerator):
        super().__init__()
        self.accelerator = accelerator
        on_cuda = accelerator.kind == "cuda"
        self.answers = {"device": accelerator.device, "is_cpu": False, "is_cuda": on_cuda, "is_mps": not on_cuda}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        with torch._C.DisableTorchFunction():
            inputs = _real_tensors((args, kwargs))
            on_device = any(_side(tensor) is DEVICE for tensor in inputs)
        if name == "__get__":
            asked = getattr(func.__self__, "__name__", None)
            return self.answers[asked] if on_device and asked in self.answers else func(*args)
        if name == "get_device" and on_device:
            return 0
        if name in ("numpy", "__array__") and on_device:
            raise TypeError(f"can't convert {self.accelerator.device} device type tensor to numpy.")
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return self._to(name, *args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward):
            return self._backward(*args, **kwargs)
        if name == "_parse_to":
            return func(*args, **kwargs)
        asked = None if kwargs.get("device") is None else self.accelerator.side_of(kwargs["device"])
        side = asked or (DEVICE if on_device else HOST)
        if (generator := kwargs.get("generator")) is not None and getattr(generator, "side", HOST) is not side:
            raise RuntimeError(f"Expected a generator for the {side} in {name}.")
        if asked:
            kwargs["device"] = "cpu"
        with self._ambient(side):
            result = func(*args, **kwargs)
        if (asked or name == "__deepcopy__") and isinstance(result, Tensor):
            return self._placed(result, side)
        return result

    @contextmanager
    def _ambient(self, side):
        before, self.accelerator.ambient = self.accelerator.ambient, side
        try:
            yield
        finally:
            self.accelerator.ambient = before

    def _placed(self, tensor, side, dtype=None):
        with torch._C.DisableTorchFunction():
            if side is None or not _real_tensors(tensor) or _side(tensor) is side:
                return tensor
            return _Move.apply(tensor, self.accelerator, side, dtype or tensor.dtype)

    def _to(self, name, tensor, *args, copy=False, **kwargs):
        with torch._C.DisableTorchFunction():
            if args and isinstance(other := args[0], Tensor):
                device, dtype = other.device, other.dtype
                side = _side(other) if _real_tensors(other) else None
            else:
                device, dtype, *_ = torch._C._nn._parse_to(*args or [name] * (name != "to"), **kwargs)
                side = None if device is None else self.accelerator.side_of(device)
            if (moved := self._placed(tensor, side, dtype)) is not tensor:
                return moved
            layout = {key: kwargs[key] for key in ("memory_format",) if key in kwargs}
            return tensor.to(device="cpu" if side else device, dtype=dtype, copy=copy, **layout)

    def _backward(
        self, tensor, gradient=None, retain_graph=None, create_graph=False, inputs=None, grad_tensors=None, **_
    ):
        """Straight to the engine with this mode on, so that hooks and recomputed blocks see the pretend device too."""
        roots = tuple(tree_leaves(tensor))
        given = gradient if grad_tensors is None else grad_tensors
        seeds = tuple(map(torch.ones_like, roots)) if given is None else tuple(tree_leaves(given))
        with self, self._ambient(EITHER):
            torch.autograd.Variable._execution_engine.run_backward(
                roots, seeds, bool(retain_graph), create_graph, tuple(inputs or ()), True, accumulate_grad=True
            )


@contextmanager
def pretend(kind, **options):
    """Make `cuda` or `mps` available, to torch and to Lightning."""
    accelerator = Accelerator(kind, **options)

    def on_cpu(function, place=0):
        def call(*args, **kwargs):
            kwargs = {key: "cpu" if key == "device_type" else value for key, value in kwargs.items()}
            return function(*("cpu" if index == place else value for index, value in enumerate(args)), **kwargs)

        return call

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            generator = super().__new__(cls)
            generator.side = accelerator.side_of(device)
            return generator

        def __init__(self, device="cpu"):
            pass

    lightning = CUDAAccelerator if kind == "cuda" else MPSAccelerator
    replacements = [
        (torch, "Generator", Generator),
        (DeferredStopCheck, "is_supported", staticmethod(lambda *_, **__: False)),  # it needs the device's events
        (torch.autocast, "__init__", on_cpu(torch.autocast.__init__, place=1)),
        (torch, "is_autocast_enabled", on_cpu(torch.is_autocast_enabled)),
        (torch, "get_autocast_dtype", on_cpu(torch.get_autocast_dtype)),
        (torch.cuda, "is_bf16_supported", lambda **_: True),
        (torch.cuda, "get_device_name", lambda _: "pretend"),
        (torch.cuda, "memory_allocated", lambda _: accelerator.held),
        (torch.cuda, "memory_reserved", lambda _: accelerator.held),
        (torch.cuda, "mem_get_info", lambda _: (accelerator.capacity - accelerator.held, accelerator.capacity)),
        (lightning, "is_available", staticmethod(lambda: True)),
        (lightning, "parse_devices", staticmethod(lambda _: [0])),
        *((lightning, hook, lambda *_: None) for hook in ("setup", "setup_device", "teardown")),
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value))
        # What a checkpoint saves is described from inside a kernel, where tensors admit to being on the CPU.
        described = {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype, "side": _side(tensor)}}
        stack.enter_context(patch.dict(checkpoint._allowed_determinism_checks_to_fns, described))
        with _Kernels(accelerator), _Placement(accelerator):
            yield accelerator
