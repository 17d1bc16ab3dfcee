//! A host's agent: the ancestor of all its processes, which serves `link::cluster` and `remote`.

use super::environment::Environment;
use super::layout::Layout;
use super::network::HostNetwork;
use super::remote::{self, Start};
use super::supervisor::cannot_start;
use super::{Plan, job, namespaces, processes};
use crate::child::Parent;
use crate::signals::{self, Signals};
use ferrule::host::fd::{self, Fd};
use ferrule::host::local::LocalSocket;
use ferrule::host::tuning::SETUP_SILENCE;
use ferrule::host::{Error, Result, clock};
use ferrule::link::cluster::{self, Channel, Cluster};
use ferrule::link::survey::Survey;
use serde_json::{Value, json};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{env, mem, thread};

pub struct Agent<'a> {
    layout: Layout,
    rank: u8,
    signals: &'a Signals,
    environment: Environment<'a>,
    network: Option<HostNetwork>,
    listener: LocalSocket,
    /// Those who have connected and not yet asked.
    clients: Vec<Channel>,
    commands: Vec<Running>,
}

struct Running {
    client: Channel,
    pid: i32,
    /// Where its signals go: to its process group, if that is its own.
    target: i32,
}

impl<'a> Agent<'a> {
    /// Makes the host, reports, and serves until the supervisor has gone.
    pub fn run(
        plan: &'a Plan,
        layout: Layout,
        rank: u8,
        cluster: &'a Cluster,
        signals: &'a Signals,
        supervisor: &Parent,
    ) {
        let set_up = || {
            let (mut network, mut shared) = (None, Vec::new());
            if layout.is_isolated() {
                network = Some(namespaces::enter_host(layout, rank)?);
                let keep = plan.uses_shared_memory(cluster.folder());
                shared = namespaces::mount_host_files(layout, rank, cluster.folder(), keep);
                if plan.needs_raw_sockets {
                    namespaces::pass_on_net_raw().map_err(cannot_start)?;
                }
            }
            let listener = listen(&cluster.socket_path(rank.into())).map_err(cannot_start)?;
            let job = plan.job.map(|job| job.allocate(layout, rank));
            let job = job.transpose().map_err(cannot_start)?;
            let (folder, of_cluster) = (cluster.folder(), &plan.variables);
            let environment = Environment { layout, rank, folder, of_cluster, job };
            let (clients, commands) = Default::default();
            supervisor.report(Ok(shared.into()));
            Ok(Self { layout, rank, signals, environment, network, listener, clients, commands })
        };
        match set_up() {
            Ok(agent) => agent.serve(supervisor),
            Err(reason) => supervisor.report(Err(reason)),
        }
    }

    fn serve(mut self, supervisor: &Parent) {
        loop {
            let mut fds =
                vec![supervisor.readable(), self.signals.readable(), self.listener.fd().readable()];
            let clients = self.clients.iter().chain(self.commands.iter().map(|it| &it.client));
            fds.extend(clients.map(|client| client.0.fd().readable()));
            fd::poll(&mut fds, None);
            if self.signals.take_ending() || fds[0].revents != 0 {
                processes::kill_descendants(|_, _| {});
                return;
            }
            processes::reap(|pid, status| self.report_end(pid, status, false));
            self.commands.retain(Running::obey_client);
            match self.listener.accept() {
                Ok(socket) => self.clients.push(Channel(socket)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // It is out of descriptors until a command ends.
                Err(_) => fd::sleep(SETUP_SILENCE),
            }
            for client in mem::take(&mut self.clients) {
                match client.receive() {
                    Ok((request, fds)) => self.handle(client, request, &fds),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        self.clients.push(client)
                    }
                    Err(_) => {}
                }
            }
        }
    }

    fn handle(&mut self, client: Channel, request: Value, fds: &[Fd]) {
        let outcome = match request["command"].as_str() {
            Some("survey") => return self.survey(client, request),
            Some(job::REQUEST) => return job::answer(&client, self.environment.job),
            Some("kill") => self.kill(),
            Some("cut") => self.cut(&request["hosts"]),
            _ => match self.start(&request, fds) {
                Ok((pid, target)) => {
                    client.answer(Ok(remote::started(target == pid)));
                    return self.commands.push(Running { client, pid, target });
                }
                Err(error) => Err(error),
            },
        };
        client.answer(outcome);
    }

    /// On a thread, since a stopped process keeps it waiting.
    fn survey(&self, client: Channel, request: Value) {
        let (is_alone, ours) = (self.network.is_some(), self.layout.all_addresses(self.rank));
        let _ = thread::Builder::new().spawn(move || {
            let pids: Vec<_> = serde_json::from_value(request["pids"].clone()).unwrap_or_default();
            let timeout = Duration::from_secs_f64(request["seconds"].as_f64().unwrap_or(0.0));
            let replies = Survey::new(&request["request"], &pids)
                .run_on(|address| is_alone || ours.contains(&address), timeout);
            let replies = replies.map(|all| all.into_iter().map(cluster::reply_to_json).collect());
            client.answer(replies.map(|all: Value| json!({ "replies": all })).map_err(Into::into));
        });
    }

    fn kill(&mut self) -> Result<Value> {
        // A command that has failed by itself stays a failure.
        processes::reap(|pid, status| self.report_end(pid, status, false));
        if processes::kill_descendants(|pid, status| self.report_end(pid, status, true)) {
            return Ok(json!({}));
        }
        Err(Error::new(libc::EBUSY, format_args!("a process of host{} does not die", self.rank)))
    }

    fn cut(&self, hosts: &Value) -> Result<Value> {
        let ranks: Vec<u8> = serde_json::from_value(hosts.clone()).map_err(io::Error::from)?;
        self.network.iter().try_for_each(|network| network.cut_off(&ranks))?;
        Ok(json!({}))
    }

    /// Returns the command's process id, and the target of its signals.
    fn start(&self, request: &Value, streams: &[Fd]) -> Result<(i32, i32)> {
        let start = Start::from_json(request).map_err(io::Error::from)?;
        let (Some((program, arguments)), [stdin, stdout, stderr]) =
            (start.words.split_first(), streams)
        else {
            return Err(Error::new(
                libc::EMFILE,
                format_args!("too many commands run on the host"),
            ));
        };
        let [stdin, stdout, stderr] =
            [stdin, stdout, stderr].map(|stream| stream.raw().as_fd().try_clone_to_owned());
        let mut command = Command::new(program);
        command.args(arguments).env_clear();
        command.envs(self.environment.of_command(start.variables, &start.options)?);
        // We may be in it without the right to enter it.
        if !env::current_dir().is_ok_and(|ours| ours == start.folder) {
            self.check_folder(start.folder.as_ref())?;
            command.current_dir(&start.folder);
        }
        start.inherited.pass_to(&mut command);
        command.stdin(stdin?).stdout(stdout?).stderr(stderr?);
        // Only a process of our session can be joined.
        let group = start.group.filter(|&(_, session)| Some(session) == remote::session());
        self.signals.prepare(command.process_group(group.map_or(0, |(group, _)| group)));
        let refusal = |error: io::Error| {
            Error::new(error.raw_os_error().unwrap_or(libc::EIO), format_args!("{error}"))
        };
        let pid = command.spawn().map_err(refusal)?.id() as i32;
        Ok((pid, if group.is_some() { pid } else { -pid }))
    }

    /// Afterwards its fault could not be told from the program's.
    fn check_folder(&self, folder: &Path) -> Result<()> {
        folder.join(".").metadata().map(drop).map_err(|cause| {
            let message = format_args!("cannot enter {folder:?} on host{}: {cause}", self.rank);
            Error::new(libc::ENODEV, message)
        })
    }

    fn report_end(&mut self, pid: i32, status: ExitStatus, with_host: bool) {
        if let Some(at) = self.commands.iter().position(|command| command.pid == pid) {
            let ending = remote::Ending { status, with_host, time: clock::now() };
            self.commands.swap_remove(at).client.answer(Ok(ending.to_json()));
        }
    }
}

impl Running {
    /// Passes a signal on, or kills the command if the client has gone. Returns whether that is
    /// still there.
    fn obey_client(&self) -> bool {
        match self.client.receive() {
            Ok((message, _)) => signals::send(self.target, remote::signal_in(&message)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => {
                signals::send(self.target, libc::SIGKILL);
                return false;
            }
        }
        true
    }
}

/// Whoever can connect can run commands as this user.
fn listen(path: &Path) -> io::Result<LocalSocket> {
    let listener = LocalSocket::sequenced()?;
    listener.bind_path(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    listener.listen().map(|()| listener)
}
