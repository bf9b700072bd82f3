"""A worker extension that watches InternVL's encoder, and makes it slow or faulty on request."""

import json
import os
import time

import torch


class Faults:
    def misbehave(self, fault="none", delay="0"):
        model = self.get_model()
        vars(model).pop("extract_feature", None)
        original = model.extract_feature
        self.tiles_encoded, self.reds = 0, []

        def extract_feature(pixels):
            self.tiles_encoded += len(pixels)
            self.reds.append(float(pixels[0, 0].float().mean()))
            time.sleep(float(delay))
            rows = original(pixels)
            # This holds for magenta whether or not the pixels are normalised yet.
            red, green, blue = pixels.float().unbind(1)
            poisoned = ((red - green > 4) & (blue - green > 4)).flatten(1).all(1)
            if poisoned.any():
                if fault == "memory":
                    raise torch.OutOfMemoryError("out of memory")
                if fault == "device":
                    raise torch.AcceleratorError("an illegal memory access was encountered")
                if fault == "second rank" and self.rank == 1:
                    raise RuntimeError("only here")
                if fault == "death":
                    os._exit(1)
                if fault == "nan":
                    rows[poisoned] = torch.nan
            return rows

        model.extract_feature = extract_feature

    def order(self):
        """How red the first tile of each batch was."""
        return json.dumps(self.reds)

    def tiles(self):
        return str(self.tiles_encoded)
