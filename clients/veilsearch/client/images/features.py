"""The built-in features of a decoded image. Changing one changes a stored format: it needs a new name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2, vq

from veilsearch.client.metrics import Signature
from veilsearch.client.support.extras import needs_extra

with needs_extra("images", "reading images"):
    import cv2
    from PIL.Image import Image, Resampling

HSV_BINS = [16, 4, 4]
TEXTURE_WEIGHT = 2.5
TEXTURE_STEP = 3  # grey levels by which a neighbour must be brighter, so that noise is not texture
NEIGHBOURS = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)]

CLUSTERS = 12
LIGHTNESS_WEIGHT = 0.5  # exposure changes lightness more than hue

HASH_SIDE, HASH_FREQUENCIES = 64, 16

SIFT_WIDTH, KEYPOINTS = 128, 400
WORDS, WORDS_KEPT = 128, 24


def colour_and_texture(image: Image) -> NDArray[np.float32]:
    """Histograms of HSV colour and of local binary patterns. Square roots make L2 compare them well."""
    rgb = np.asarray(image)
    hsv, grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV), cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    colours = cv2.calcHist([hsv], [0, 1, 2], None, HSV_BINS, [0, 180, 0, 256, 0, 256]).ravel()
    threshold = grey[1:-1, 1:-1].astype(np.int16) + TEXTURE_STEP
    height, width = threshold.shape
    patterns = np.zeros(threshold.shape, np.uint8)
    for bit, (top, left) in enumerate(NEIGHBOURS):
        patterns += (grey[top : top + height, left : left + width] >= threshold) * np.uint8(1 << bit)
    textures = np.bincount(patterns.ravel(), minlength=256)
    vector = np.concatenate(
        [np.sqrt(colours / grey.size), TEXTURE_WEIGHT * np.sqrt(textures / patterns.size)]
    )
    # Two decimals cost no precision in a search, and are stored in a byte.
    return np.array(vector.round(2), np.float32)


def colour_clusters(image: Image) -> Signature:
    """The image's main colours in CIELAB, each weighted by its number of pixels."""
    lab = cv2.cvtColor(np.asarray(image, np.float32) / 255, cv2.COLOR_RGB2Lab)
    points = np.array(lab[::2, ::2].reshape(-1, 3) * (LIGHTNESS_WEIGHT, 1, 1), np.float32)
    # Starting from slices of the colours, and not at random, gives an image the same signature each time.
    start = np.empty((len(points), 1), np.int32)
    start[np.argsort(points.sum(axis=1), kind="stable"), 0] = np.arange(len(points)) * CLUSTERS // len(points)
    until = (cv2.TERM_CRITERIA_MAX_ITER + cv2.TERM_CRITERIA_EPS, 10, 0.5)
    _, labels, centres = cv2.kmeans(points, CLUSTERS, start, until, 1, cv2.KMEANS_USE_INITIAL_LABELS)
    colours, colour_of = np.unique(centres.round(), axis=0, return_inverse=True)
    return Signature(
        colours, np.bincount(colour_of.ravel()[labels.ravel().astype(int)], minlength=len(colours))
    )


def robust_hash(image: Image) -> NDArray[np.bool_]:
    """Which of the 256 lowest spatial frequencies are above their median."""
    grey = np.asarray(image.convert("F").resize((HASH_SIDE, HASH_SIDE), Resampling.BOX))
    # Rounded, or the bits of a flat image would be those of the arithmetic's noise.
    spectrum = cv2.dct(grey)[:HASH_FREQUENCIES, :HASH_FREQUENCIES].ravel().round(1)
    return np.array(spectrum > np.median(spectrum))


def descriptors(image: Image) -> NDArray[Any]:
    """SIFT descriptors of the strongest keypoints. An image without any has a single blank one."""
    _, found = cv2.SIFT.create(KEYPOINTS).detectAndCompute(np.asarray(image.convert("L")), None)
    return np.zeros((1, SIFT_WIDTH), np.uint8) if found is None else found.astype(np.uint8)


def cluster_words(descriptor_sets: Sequence[NDArray[Any]]) -> bytes:
    """A vocabulary: the centres of clusters of descriptors, a byte for each value."""
    distinct = np.unique(np.concatenate(descriptor_sets), axis=0).astype(np.float32)
    start = np.random.default_rng().permutation(distinct)[:WORDS]
    return kmeans2(distinct, start, minit="matrix")[0].round().astype(np.uint8).tobytes()


def bag_of_words(image: Image, vocabulary: bytes) -> Signature:
    """The commonest visual words, each weighted by the number of descriptors that are nearest to it."""
    words = np.frombuffer(vocabulary, np.uint8).reshape(-1, SIFT_WIDTH)
    # Sums of products of bytes are exact in float64, so every machine picks the same word.
    counts = np.bincount(vq(descriptors(image).astype(float), words.astype(float))[0])
    kept = np.argsort(-counts, kind="stable")[: min(WORDS_KEPT, np.count_nonzero(counts))]
    return Signature(words[kept], counts[kept])
