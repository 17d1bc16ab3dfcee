//! `ferrule perf`: latency, bandwidth and message rate of RU queue pairs, which perftest lacks.

mod group;
mod rank;
mod report;
mod round;

use crate::Failure;
use crate::options::Options;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use group::Group;
use rank::Rank;
use report::Report;
use round::Layout;

/// The largest size of `--all`.
const LARGEST: u32 = 1 << 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum Test {
    SendLat,
    WriteLat,
    ReadLat,
    SendBw,
    WriteBw,
    ReadBw,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Send,
    Write,
    Read,
}

/// What all ranks must agree on.
#[derive(Debug, clap::Args)]
struct Plan {
    test: Test,
    /// Bytes in a message. Default: 2 for latency, 65536 for bandwidth
    #[arg(short, long, value_name = "BYTES", value_parser = value_parser!(u32).range(1..=1 << 30))]
    size: Option<u32>,
    /// Run every size from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size")]
    all: bool,
    /// Messages from each sender to each of its targets
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    iters: u32,
    /// Requests in flight from each sender
    #[arg(short, long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u32).range(1..))]
    tx_depth: u32,
    /// Receives posted at once
    #[arg(short, long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    rx_depth: u32,
    /// Requests in one post
    #[arg(short = 'l', long, alias = "post_list", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    post_list: u32,
    /// Send messages of up to this size inline
    #[arg(short = 'I', long, alias = "inline_size", value_name = "BYTES", default_value_t = 0)]
    inline_size: u32,
    /// The path MTU. Default: the port's
    #[arg(short, long, value_name = "BYTES", value_parser = mtu_parser())]
    mtu: Option<u32>,
    /// Ask for message order, and so use ROD
    #[arg(long)]
    ordered: bool,
    /// How many processes take part: the server and its clients, which all send to it
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(2..=4096))]
    ranks: u32,
    /// Every process sends to every other
    #[arg(short = 'b', long, visible_alias = "bidirectional")]
    all_to_all: bool,
    /// Give each message bytes of its own and compare them on arrival. This lowers the figures
    #[arg(long)]
    check: bool,
}

fn mtu_parser() -> impl TypedValueParser<Value = u32> {
    PossibleValuesParser::new(["256", "512", "1024", "2048", "4096"]).try_map(|text| text.parse())
}

impl Plan {
    fn verb(&self) -> Verb {
        match self.test {
            Test::SendLat | Test::SendBw => Verb::Send,
            Test::WriteLat | Test::WriteBw => Verb::Write,
            Test::ReadLat | Test::ReadBw => Verb::Read,
        }
    }

    fn is_latency(&self) -> bool {
        matches!(self.test, Test::SendLat | Test::WriteLat | Test::ReadLat)
    }

    fn sizes(&self) -> Vec<u32> {
        if self.all {
            return (1..=LARGEST.ilog2()).map(|power| 1 << power).collect();
        }
        vec![self.size.unwrap_or(if self.is_latency() { 2 } else { 65536 })]
    }

    /// Whether rank `from` posts requests for rank `to`.
    fn sends(&self, from: u32, to: u32) -> bool {
        let answers = self.is_latency() && self.verb() != Verb::Read;
        from != to && (to == 0 || self.all_to_all || answers)
    }
}

#[derive(clap::Args)]
pub struct Perf {
    #[command(flatten)]
    plan: Plan,
    /// The server's address. Without one, be the server
    server: Option<String>,
    /// The TCP port on which the server gathers its clients
    #[arg(short, long, default_value_t = 18515)]
    port: u16,
    /// The device. Default: the first
    #[arg(short = 'd', long, value_name = "NAME")]
    ib_dev: Option<String>,
    /// The source GID, whose type chooses UDP or native IP
    #[arg(short = 'x', long, value_name = "N", default_value_t = 0)]
    gid_index: u8,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
}

impl Perf {
    pub fn execute(self) -> Result<(), Failure> {
        let plan = &self.plan;
        if plan.is_latency() && (plan.ranks > 2 || plan.all_to_all) {
            let message = "--ranks and --all-to-all are for the bandwidth tests".into();
            return Err(Failure { message, status: 2 });
        }
        self.options.apply()?;
        let mut rank = Rank::open(plan, self.ib_dev.as_deref(), self.gid_index)?;
        let mut group = match &self.server {
            None => Group::serve((rank.address, self.port).into(), plan)?,
            Some(server) => Group::join(server, self.port, plan)?,
        };
        rank.meet(&mut group)?;

        let mut report = Report::new(plan, self.json);
        for size in plan.sizes() {
            let times = round::run(&rank, &mut group, plan, Layout::new(plan, size))?;
            report.add(size, &group.gather(report::summary(plan, times))?)?;
        }
        report.end()
    }
}
