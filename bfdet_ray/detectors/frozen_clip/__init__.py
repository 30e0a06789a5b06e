"""A strict-track detector in plain torch: small heads on a frozen CLIP ResNet. Inside it, boxes run from 0 to 1."""
