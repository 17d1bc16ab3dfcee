//! The ranks of a run, which exchange lines of JSON through the server over TCP.

use super::Plan;
use crate::Failure;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

/// How long a client waits for a server that was started with it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

struct Connection(BufReader<TcpStream>);

impl Connection {
    fn new(stream: TcpStream) -> Result<Self, Failure> {
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    fn send(&mut self, value: &Value) -> Result<(), Failure> {
        let sent = self.0.get_mut().write_all(format!("{value}\n").as_bytes());
        Ok(sent.map_err(|_| "another rank has ended")?)
    }

    fn receive(&mut self) -> Result<Value, Failure> {
        let mut line = String::new();
        self.0.read_line(&mut line).ok().filter(|&len| len > 0).ok_or("another rank has ended")?;
        Ok(serde_json::from_str(&line).map_err(|_| "the other side is not `ferrule perf`")?)
    }

    /// Swaps greetings, and gives the other side's.
    fn greet(&mut self, plan: &Plan, rank: Option<u32>) -> Result<Value, Failure> {
        let ours = format!("{plan:?}");
        self.send(&json!({ "plan": ours, "rank": rank }))?;
        let greeting = self.receive()?;
        let theirs = greeting["plan"].as_str().unwrap_or_default();
        let fields = |plan: &str| -> Vec<String> {
            plan.trim_start_matches("Plan {").split([',', '}']).map(|it| it.trim().into()).collect()
        };
        match fields(&ours).iter().zip(fields(theirs)).find(|(ours, theirs)| *ours != theirs) {
            Some((ours, theirs)) => {
                Err(format!("the options differ: `{ours}` here, `{theirs}` on the other side")
                    .into())
            }
            None => Ok(greeting),
        }
    }
}

pub struct Group {
    /// The server is rank 0.
    pub rank: u32,
    /// The server's, to each client in order; a client's, to the server.
    connections: Vec<Connection>,
}

impl Group {
    pub fn serve(address: SocketAddr, plan: &Plan) -> Result<Self, Failure> {
        let listener = TcpListener::bind(address)
            .map_err(|error| format!("cannot listen on {address}: {error}"))?;
        let admit = |rank| {
            let mut connection = Connection::new(listener.accept()?.0)?;
            connection.greet(plan, Some(rank)).map(|_| connection)
        };
        Ok(Self { rank: 0, connections: (1..plan.ranks).map(admit).collect::<Result<_, _>>()? })
    }

    pub fn join(server: &str, port: u16, plan: &Plan) -> Result<Self, Failure> {
        let start = Instant::now();
        let stream = loop {
            match TcpStream::connect((server, port)) {
                Ok(stream) => break stream,
                Err(error)
                    if error.kind() == ErrorKind::ConnectionRefused
                        && start.elapsed() < CONNECT_TIMEOUT =>
                {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(error) => {
                    return Err(format!("cannot reach {server}, port {port}: {error}").into());
                }
            }
        };
        let mut connection = Connection::new(stream)?;
        let rank =
            connection.greet(plan, None)?["rank"].as_u64().ok_or("the server gave no rank")?;
        Ok(Self { rank: rank as u32, connections: vec![connection] })
    }

    /// Everyone's value, by rank. It returns only once all have called it.
    pub fn gather(&mut self, ours: Value) -> Result<Vec<Value>, Failure> {
        if self.rank != 0 {
            self.connections[0].send(&ours)?;
            return Ok(serde_json::from_value(self.connections[0].receive()?)?);
        }
        let mut all = vec![ours];
        for connection in &mut self.connections {
            all.push(connection.receive()?);
        }
        let value = Value::from(&all[..]);
        self.connections.iter_mut().try_for_each(|connection| connection.send(&value))?;
        Ok(all)
    }

    pub fn barrier(&mut self) -> Result<(), Failure> {
        self.gather(Value::Null).map(drop)
    }
}
