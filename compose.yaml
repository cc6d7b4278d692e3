# All services for one workspace: Prefect, its workers, the schedule, MLflow and the model server.
#   WORKSPACE=/path/to/shop OWNER="$(id -u):$(id -g)" docker compose up --build
name: hffsl

x-in-workspace: &in-workspace
  user: ${OWNER:?set OWNER to the workspace's user and group, such as 1000:1000}
  # MLflow stores absolute paths, so the workspace has the same path as on the host.
  working_dir: ${WORKSPACE:?set WORKSPACE to the absolute path of a workspace}
  # Every server then listens only on the host's loopback interface.
  network_mode: host
  init: true
  restart: unless-stopped

services:
  worker:
    <<: *in-workspace
    build: { context: ., target: worker }
    # The schedule needs the name of the time zone: TZ, or else that of the file which the host's
    # /etc/localtime links to. The mount table has its path.
    command:
      - sh
      - -c
      - |
        zone=$$(sed -n 's|.*/zoneinfo/\([^ ]*\) /run/host-localtime .*|\1|p' /proc/self/mountinfo)
        export TZ="$${TZ:-$${zone:-UTC}}"
        exec hffsl up --prefect-port 4200 --mlflow-port 5000 --review-port 8100
    environment:
      TZ: ${TZ:-}
    volumes:
      - ${WORKSPACE}:${WORKSPACE}
      - /etc/localtime:/run/host-localtime:ro
      - home:/home/hffsl
    stop_grace_period: 30s

  # It exits and restarts until the first champion is registered.
  serving:
    <<: *in-workspace
    build: { context: ., target: serving }
    # The worker generates the token, which its MLflow server requires.
    command:
      - sh
      - -ec
      - |
        MLFLOW_TRACKING_TOKEN=$$(cat .prefect/token)
        export MLFLOW_TRACKING_TOKEN
        exec hffsl serve --port 8000
    environment:
      MLFLOW_TRACKING_URI: http://127.0.0.1:5000
    volumes:
      - ${WORKSPACE}:${WORKSPACE}  # It writes the inbox and the drift signal.
    depends_on: [worker]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 60s

volumes:
  # Caches the downloaded pretrained weights.
  home:
