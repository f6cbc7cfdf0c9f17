"""The factor on the loss that keeps fp16 gradients in range."""

from argparse import Namespace


class LossScale:
    def __init__(self, args: Namespace) -> None:
        self._args, self.adapts = args, args.fp16 and not args.loss_scale
        self.value = float((args.loss_scale or args.initial_loss_scale) if args.fp16 else 1)
        self.clean_steps, self.overflows_left = 0, args.hysteresis

    @property
    def can_fall(self) -> bool:
        return self.adapts and self.value > self._args.min_loss_scale

    def update(self, overflowed: bool) -> None:
        if not self.adapts:
            return
        if overflowed:
            self.clean_steps, self.overflows_left = 0, self.overflows_left - 1
            if self.overflows_left <= 0:
                self.value = max(self.value / 2, self._args.min_loss_scale)
            return
        self.clean_steps += 1
        if self.clean_steps >= self._args.loss_scale_window:
            self.value, self.clean_steps, self.overflows_left = self.value * 2, 0, self._args.hysteresis
