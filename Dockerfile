FROM python:3.15-slim-trixie AS interpreter

# The database of docker-compose.yml: PostGIS with the extension dbscan_db.
FROM postgis/postgis:18-3.7 AS database
USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends "postgresql-plpython3-$PG_MAJOR" \
    && rm -r /var/lib/apt/lists
# Off the PATH, since PL/Python is linked to Debian's own Python. Both images are Debian 13.
COPY --from=interpreter /usr/local /opt/python
COPY . /source
RUN /opt/python/bin/python3 -m venv /opt/dbscan_db \
    && /opt/dbscan_db/bin/pip install --no-cache-dir "/source[frames]" \
    && rm -r /source \
    && /opt/dbscan_db/bin/dbscan-db extension install \
    && echo 'CREATE EXTENSION dbscan_db CASCADE;' > /docker-entrypoint-initdb.d/20_dbscan_db.sql
USER postgres

# The worker. Any other command works too: docker run IMAGE job list
FROM interpreter AS worker
ARG EXTRAS=""
COPY . /source
RUN pip install --no-cache-dir "/source$EXTRAS" && rm -r /source && useradd --create-home worker
USER worker
ENTRYPOINT ["dbscan-db"]
CMD ["worker"]
