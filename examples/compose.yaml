# perftest between two containers, with no privileges and no device. From the top of the checkout:
#
#     scripts/package && docker build --tag ferrule .
#     docker compose --file examples/compose.yaml run --rm client
#     docker compose --file examples/compose.yaml down
x-host: &host
  image: ${IMAGE:-ferrule}
  networks: [fabric]
  user: nobody
  cap_drop: [ALL]
  read_only: true

services:
  server:
    <<: *host
    command: ib_write_bw -F
    healthcheck:
      test: ss --no-header --listening --tcp sport = 18515 | grep --quiet .
      interval: 1s
      retries: 60

  client:
    <<: *host
    command: ib_write_bw -F server
    depends_on:
      server:
        condition: service_healthy

networks:
  fabric:
    internal: true
