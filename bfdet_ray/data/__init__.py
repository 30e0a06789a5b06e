"""Reading datasets and images, names, and augmentation."""
