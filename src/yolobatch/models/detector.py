"""The detector: Ultralytics' backbone and neck layers with an anchor-based or anchor-free head."""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from yolobatch.errors import UserError
from yolobatch.models.class_names import match_classes
from yolobatch.models.heads.anchor_based import AnchorHead
from yolobatch.models.heads.anchor_free import AnchorFreeHead, build_ultralytics_config, set_class_count
from yolobatch.models.spec import ModelSpec
from yolobatch.models.vendor import Conv, fuse_conv_and_bn, initialize_weights, parse_model
from yolobatch.models.weights.files import Weights

_PROBE_PX = 128


def copy_to_host(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Return host copies of `tensors` that share no memory with them, using one device transfer per dtype."""
    copies: dict[str, np.ndarray] = {}
    for dtype in {tensor.dtype for tensor in tensors.values()}:
        group = {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}
        flat = torch.cat([tensor.reshape(-1) for tensor in group.values()]).cpu().numpy()
        chunks = np.split(flat, np.cumsum([tensor.numel() for tensor in group.values()])[:-1])
        copies |= {
            name: chunk.reshape(tensor.shape) for (name, tensor), chunk in zip(group.items(), chunks, strict=True)
        }
    return {name: copies[name] for name in tensors}


class Detector(nn.Module):
    def __init__(self, spec: ModelSpec, classes: list[str]) -> None:
        super().__init__()
        self.spec, self.classes = spec, classes
        config = spec.to_dict() if spec.anchors else build_ultralytics_config(spec)
        self._head_inputs: list[int] = (config["head"].pop() if spec.anchors else config["head"][-1])[0]
        try:
            self.model, reused_indices = parse_model(config, 3, verbose=False)
            ultralytics_head = None if spec.anchors else self.model.pop(-1)
            if ultralytics_head:
                set_class_count(ultralytics_head, spec.nc)
            self._saved_layer_indices = {*reused_indices, *self._head_inputs}
            self._feature_layers = list(self.model)
            with torch.no_grad():
                features = self.eval()._extract_features(torch.zeros(1, 3, _PROBE_PX, _PROBE_PX))
        except (RuntimeError, TypeError, LookupError, ValueError, ArithmeticError, AssertionError) as error:
            raise UserError(f"The layers of the model's YAML do not fit together: {error}") from error
        widths = [feature.shape[1] for feature in features]
        strides = [_PROBE_PX // feature.shape[2] for feature in features]
        if 0 in strides:
            raise UserError("The head of the model's YAML receives a feature map that is larger than the image.")
        self.model.append(spec.task.build_head(widths, strides, ultralytics_head))
        initialize_weights(self)
        self.train()

    @classmethod
    def from_weights(cls, weights: Weights) -> "Detector":
        try:
            detector = cls(weights.spec, weights.classes)
            detector.load_state_dict({name: torch.from_numpy(array) for name, array in weights.tensors.items()})
        except (RuntimeError, TypeError, UserError) as error:
            raise UserError(f"{weights.file} does not hold the model that it describes: {error!s:.300}") from None
        return detector

    def to_weights(self, img_size: int) -> Weights:
        tensors = copy_to_host(self.state_dict())
        return Weights(self.spec, self.classes, img_size, tensors)

    @property
    def head(self) -> AnchorHead | AnchorFreeHead:
        return self.model[-1]

    @property
    def stride(self) -> int:
        """The maximum stride. The input height and width must be multiples of it."""
        return max(self.head.strides)

    def validate_image_size(self, img_size: int) -> None:
        if img_size % self.stride:
            raise UserError(f"This model needs an --img-size that is a multiple of {self.stride}.")

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the head's logits for RGB `images` (batch, 3, height, width) with values in [0, 1]."""
        return self.head(self._extract_features(images))

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        saved_outputs: dict[int, Tensor] = {}
        output = images
        for index, layer in enumerate(self._feature_layers):
            saved_outputs[-1] = output
            source_indices = layer.f if isinstance(layer.f, list) else [layer.f]
            inputs = [saved_outputs[source if source >= -1 else index + source] for source in source_indices]
            if isinstance(layer, nn.Upsample) and torch.is_autocast_enabled(images.device.type):
                # Autocast would run the upsampling, and thus the following concatenation, in float32.
                with torch.autocast(images.device.type, enabled=False):
                    output = layer(inputs[0])
            else:
                output = layer(inputs if isinstance(layer.f, list) else inputs[0])
            if index in self._saved_layer_indices:
                saved_outputs[index] = output
        saved_outputs[-1] = output
        return [saved_outputs[source] for source in self._head_inputs]

    def make_gradients_contiguous(self) -> None:
        """Register hooks that make the gradient of each `Conv` output contiguous.

        The backward pass of a concatenation returns channel slices, on which CPU activations are three times slower.
        """

        def register_gradient_hook(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
            if output.requires_grad:
                output.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))

        for module in self.modules():
            if isinstance(module, Conv):
                module.register_forward_hook(register_gradient_hook)

    def to_fused(self) -> "Detector":
        """Return a copy for inference, with each batch normalization folded into its convolution."""
        detector = copy.deepcopy(self).eval().requires_grad_(False)
        for module in list(detector.modules()):
            if isinstance(module, Conv):
                module.conv, module.bn = fuse_conv_and_bn(module.conv, module.bn), nn.Identity()
        return detector

    @torch.no_grad()
    def load_fused_weights(self, source: "Detector") -> None:
        """Overwrite the parameters of this `to_fused` copy with those of `source`, in place and keeping their dtype."""
        values: dict[str, Tensor] = dict(source.named_parameters())
        for name, module in source.named_modules():
            if isinstance(module, Conv):
                conv, norm = module.conv, module.bn
                values[f"{name}.conv.weight"], values[f"{name}.conv.bias"] = fuse_conv_bn_weights(
                    conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                )
        for name, parameter in self.named_parameters():
            parameter.copy_(values[name])

    def load_pretrained_weights(self, weights: Weights, transfer_head: bool) -> tuple[int, int]:
        """Copy the tensors of `weights` whose name and shape match.

        With `transfer_head`, the head is loaded by `transfer_head_weights`. Returns the number of backbone and neck
        tensors that were copied, and their total number.
        """
        head_prefix = f"model.{len(self._feature_layers)}."
        state = self.state_dict()
        matching_names = [
            name for name, array in weights.tensors.items() if name in state and state[name].shape == array.shape
        ]
        for name in matching_names:
            if not (transfer_head and name.startswith(head_prefix)):
                state[name].copy_(torch.from_numpy(weights.tensors[name]))
        if transfer_head:
            shared_classes = match_classes(self.classes, weights.classes)
            pretrained_head = {
                name.removeprefix(head_prefix): torch.from_numpy(array)
                for name, array in weights.tensors.items()
                if name.startswith(head_prefix)
            }
            self.head.transfer_head_weights(pretrained_head, weights.spec, shared_classes)
        backbone_and_neck_names = [name for name in state if not name.startswith(head_prefix)]
        return len(set(backbone_and_neck_names) & set(matching_names)), len(backbone_and_neck_names)
