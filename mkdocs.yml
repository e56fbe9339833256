# The manual as a site. `make docs` builds it with Zensical, which reads MkDocs' configuration format.
site_name: dbscan_db
site_description: DBSCAN and GDBSCAN for PostGIS tables, files and data frames
use_directory_urls: false
exclude_docs: "*.py"

theme:
  font: false # so that no page makes a request to a font server
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Guide:
      - guide/install.md
      - guide/tutorial.md
      - guide/files.md
      - guide/tables.md
      - guide/sql.md
      - guide/qgis.md
      - guide/notebooks.md
      - guide/choosing-eps.md
      - guide/neighborhoods.md
      - guide/methods.md
      - guide/tracks.md
      - guide/results.md
      - guide/map.md
      - guide/hot-spots.md
      - guide/production.md
      - guide/jobs.md
      - guide/coming-from.md
  - Reference:
      - reference/options.md
      - reference/sources.md
      - reference/files.md
      - reference/databases.md
      - reference/clustering.md
      - reference/methods.md
      - reference/suggest.md
      - reference/results.md
      - reference/report.md
      - reference/hot-spots.md
      - reference/production.md
      - reference/big-tables.md
      - reference/jobs.md
      - reference/incremental.md
      - reference/extension.md
      - reference/qgis.md
      - reference/python.md
      - reference/api.md
      - reference/performance.md
      - reference/architecture.md
