"""The ways in which users change a sublayer's `forward`. Each passes the sublayer's output through `change`."""

from megac import nn


def changed(output, change):
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


def subclass(module, change):
    class Subclass(type(module)):
        def forward(self, *args):
            return changed(super().forward(*args), change)

    module.__class__ = Subclass
    return module


def patch(module, change):
    forward = module.forward
    module.forward = lambda *args: changed(forward(*args), change)
    return module


class Wrapper(nn.Module):
    def __init__(self, inner, change):
        self.inner, self.change = inner, change

    def forward(self, *args):
        return changed(self.inner(*args), self.change)


WAYS = subclass, patch, Wrapper


def sublayers(model):
    """The paths of all modules below the model that have a forward pass."""
    return [path for path, module in model.named_modules() if path and not isinstance(module, nn.ModuleList)]


def override(model, path, way, change):
    """Overrides the sublayer at `path` in one of the WAYS, and returns the module that is then there."""
    modules, (above, _, name) = dict(model.named_modules()), path.rpartition(".")
    new = way(modules[path], change)
    if name.isdigit():
        modules[above][int(name) - modules[above].first] = new
    else:
        setattr(modules[above], name, new)
    return new
