"""Making regions connected without changing their count."""

import numpy as np

from vgcn._jit import inline, kernel


@inline
def _get_neighbours(p: int, width: int, size: int) -> tuple[int, int, int, int]:
    """Return the flat indices of the 4 neighbours of `p`, with `p` for those outside the image."""
    x = p % width
    up, down = p - width * (p >= width), p + width * (p + width < size)
    return p - (x > 0), p + (x + 1 < width), up, down


@kernel
def fill_unlabelled_pixels(labels: np.ndarray, mask: np.ndarray) -> None:
    """Assign each unlabelled pixel of `mask`, in place, to the nearest region within `mask`."""
    width, size, flat_labels, flat_mask = (
        labels.shape[1],
        labels.size,
        labels.reshape(-1),
        mask.reshape(-1),
    )
    queue = []
    for p in range(size):
        if flat_labels[p] < 0 and flat_mask[p]:
            for q in _get_neighbours(p, width, size):
                if flat_labels[q] >= 0:
                    queue.append(q)
    head = 0
    while head < len(queue):
        p = queue[head]
        head += 1
        for q in _get_neighbours(p, width, size):
            if flat_labels[q] < 0 and flat_mask[q]:
                flat_labels[q] = flat_labels[p]
                queue.append(q)


@kernel
def label_components(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a map of the regions' 4-connected components from 0, and the first pixel of each."""
    width, size, flat_labels = labels.shape[1], labels.size, labels.reshape(-1)
    components, stack = np.full(size, -1, np.int32), np.empty(size, np.int64)
    first_pixels = np.empty(size, np.int64)
    count = 0
    for first in range(size):
        if flat_labels[first] < 0 or components[first] >= 0:
            continue
        components[first], stack[0], first_pixels[count], stack_size = count, first, first, 1
        while stack_size:
            stack_size -= 1
            for q in _get_neighbours(stack[stack_size], width, size):
                if components[q] < 0 and flat_labels[q] == flat_labels[first]:
                    components[q], stack[stack_size] = count, q
                    stack_size += 1
        count += 1
    return components.reshape(labels.shape), first_pixels[:count]


@kernel
def enforce_connectivity(
    labels: np.ndarray, seeds: np.ndarray, mask_components: np.ndarray
) -> None:
    """Keep each region's largest component in `labels`, and merge the others into neighbours.

    An empty region restarts from its seed. `mask_components` labels the components of the mask,
    with -1 outside it. Each region stays within the mask component of its seed.
    """
    flat_mask_components, mask = mask_components.reshape(-1), mask_components >= 0
    for image in range(len(labels)):
        flat_labels, image_seeds = labels[image].reshape(-1), seeds[image]
        areas = np.zeros(len(image_seeds), np.int64)
        for p in range(len(flat_labels)):
            if (
                flat_labels[p] >= 0
                and flat_mask_components[p] == flat_mask_components[image_seeds[flat_labels[p]]]
            ):
                areas[flat_labels[p]] += 1
            else:
                flat_labels[p] = -1
        for region in range(len(image_seeds)):
            # Reclaiming a seed can empty its previous owner, which then reclaims its own seed.
            while region >= 0 and not areas[region]:
                previous_owner = flat_labels[image_seeds[region]]
                flat_labels[image_seeds[region]], areas[region], region = region, 1, previous_owner
                if previous_owner >= 0:
                    areas[previous_owner] -= 1

        components, first_pixels = label_components(labels[image])
        flat_components, sizes = components.reshape(-1), np.zeros(len(first_pixels) + 1, np.int64)
        for p in range(len(flat_labels)):
            sizes[flat_components[p]] += flat_components[p] >= 0
        largest = np.full(len(image_seeds), -1)
        for i in range(len(first_pixels)):
            if sizes[i] > sizes[largest[flat_labels[first_pixels[i]]]]:
                largest[flat_labels[first_pixels[i]]] = i
        for p in range(len(flat_labels)):
            if flat_labels[p] >= 0 and flat_components[p] != largest[flat_labels[p]]:
                flat_labels[p] = -1
        fill_unlabelled_pixels(labels[image], mask)
