# Tests an RDMA program on a hosted runner. Copy this to .github/workflows/rdma.yml, and set the
# repository variable FERRULE_URL to Ferrule's git URL.
name: RDMA tests
on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    env:
      FERRULE_NETDEV: lo
    steps:
      - uses: actions/checkout@v4

      - name: Install rdma-core
        run: |
          sudo apt-get update
          sudo apt-get install --yes ibverbs-utils libclang-dev libibverbs-dev librdmacm-dev

      - name: Install Ferrule
        env:
          URL: ${{ vars.FERRULE_URL }}
        run: cargo install --locked --git "$URL" ferrule

      - name: Show the device
        run: ferrule run -- ibv_devinfo

      # Replace `make check` with your own tests.
      - name: Test
        run: ferrule run -- make check

      - name: Test on a lossy network
        run: ferrule run --link udp --drop 1% -- make check
