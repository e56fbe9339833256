import numpy as np
from matplotlib.image import imread

from dbscan_db.reports.scene import NOISE_COLOR, PALETTE


def read_pixels(png):
    """Return each pixel as one 0xRRGGBB integer."""
    return (imread(png)[..., :3] * 255).round().astype(int) @ [65536, 256, 1]


def find_image_colors(png, colors=(*PALETTE, NOISE_COLOR)):
    """Return those of `colors` that occur in the image `png`."""
    pixel_values = np.unique(read_pixels(png))
    return {color for color in colors if int(color[1:], 16) in pixel_values}


def find_map_colors(tab, colors=(*PALETTE, NOISE_COLOR)):
    """Return those of `colors` that occur on the page's map."""
    tab.wait_until_idle()
    pixel_values = tab.evaluate(
        """[...document.querySelectorAll('canvas')].flatMap(tile => {
            const copy = new OffscreenCanvas(tile.width, tile.height).getContext('2d');
            copy.drawImage(tile, 0, 0);
            const { data } = copy.getImageData(0, 0, tile.width, tile.height);
            return [...new Set(new Uint32Array(data.buffer))];
        })"""
    )
    opaque = {"#" + value.to_bytes(4, "little")[:3].hex() for value in pixel_values if value >> 24 == 255}
    return opaque & {*colors}
