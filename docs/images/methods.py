"""Draw methods.png from the table in the guide to methods. Pass a PostGIS URL; the transaction is rolled back."""

import re
import sys
from pathlib import Path

import numpy as np
import psycopg
from matplotlib.figure import Figure

import dbscan_db

IMAGE_DIRECTORY = Path(__file__).parent
PANELS = {
    "DBSCAN, eps 70 m": {"eps": "70m", "min_points": 10},
    "DBSCAN, eps 300 m": {"eps": "300m", "min_points": 10},
    "HDBSCAN*": {"method": "hdbscan", "min_cluster_size": 50, "min_points": 10},
    "OPTICS": {"method": "optics", "eps": "2km", "min_cluster_size": 50, "min_points": 20, "xi": 0.1},
}
COLORS = np.array(["#b8b8b8", *(f"C{k}" for k in (0, 1, 2, 3, 4, 5, 9, 6, 8))])


def main(url: str) -> None:
    """Cluster the guide's table once for each of `PANELS`, and save the scatter plots."""
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    with psycopg.connect(url) as conn, conn.transaction(force_rollback=True):
        conn.execute(
            re.findall(
                r"```sql\n(.*?)```", (IMAGE_DIRECTORY.parent / "guide" / "methods.md").read_text(), re.DOTALL
            )[0]
        )
        for axes, (title, options) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
            cluster_count = dbscan_db.cluster(conn, "homes", **options).clusters
            rows = conn.execute("SELECT ST_X(geom), ST_Y(geom), coalesce(cluster_id, 0) FROM homes")
            x, y, cluster = np.array(rows.fetchall()).T
            conn.execute("ALTER TABLE homes DROP cluster_id")
            axes.scatter(x, y, s=5, c=COLORS[cluster.astype(int)], linewidths=0)
            axes.set(title=f"{title}: {cluster_count} clusters", aspect="equal", xticks=[], yticks=[])
    figure.savefig(IMAGE_DIRECTORY / "methods.png", dpi=120, bbox_inches="tight")


if __name__ == "__main__":
    main(sys.argv[1])
