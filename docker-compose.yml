# A PostGIS with the extension dbscan_db, for development, on this machine only. See docs/reference/databases.md.
services:
  postgis:
    build: { context: ., target: database }
    platform: linux/amd64 # the base image's only build; other processors emulate it
    environment:
      # Not dbscan_db: a role puts the schema of its own name on its search path.
      POSTGRES_USER: gis
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD to a password of your choice}
      POSTGRES_DB: gis
    ports:
      - "127.0.0.1:${POSTGRES_PORT:-5432}:5432"
    volumes:
      - data:/var/lib/postgresql
    shm_size: 1gb
    healthcheck:
      # Over TCP, because the server that runs the first set-up answers on the socket alone.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=gis", "--dbname=gis"]
      interval: 2s
      timeout: 5s
      retries: 30
      start_period: 30s

  # Runs saved jobs: docker compose --profile worker up. See docs/reference/jobs.md.
  worker:
    profiles: [worker]
    build: .
    environment: &database
      PGHOST: postgis
      PGUSER: gis
      PGPASSWORD: ${POSTGRES_PASSWORD}
      PGDATABASE: gis
    depends_on:
      postgis:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 30s

  # Spreads big tables over workers: docker compose --profile dask up. See docs/reference/big-tables.md.
  # Dask has no login and runs what it is sent, so it publishes no port.
  dask-scheduler:
    profiles: [dask]
    build: &with-dask
      context: .
      args: { EXTRAS: "[dask]" }
    entrypoint: [dask, scheduler, --no-dashboard]

  dask-worker:
    profiles: [dask]
    build: *with-dask
    entrypoint: [dask, worker, "tcp://dask-scheduler:8786", --nthreads, "1", --no-dashboard]
    deploy: { replicas: 2 }
    depends_on: [dask-scheduler]

  dask-client:
    profiles: [dask-client]
    build: *with-dask
    environment: *database

volumes:
  data:
