//! The launcher's output and status, and what is left when it has gone.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use super::{Kind, machine, on_each_kind, script, sorted_lines, tool, wait_for_lines};
use crate::harness::{prefix, scratch_dir, variants, wait_until};

#[test]
fn the_first_failure_sets_the_status_and_ends_the_others() {
    let line = r#"case $FERRULE_RANK in
        0) trap 'echo asked; exit 9' TERM; touch $1/0; sleep 80 & wait ;;
        1) trap '' TERM; touch $1/1; sleep 80; echo survived ;;
        2) until [[ -e $1/0 && -e $1/1 ]]; do sleep 0.01; done; exit 7 ;;
    esac"#;
    let folder = scratch_dir();
    let finished = script(&machine(), "-n 3", line).arg(folder.path()).run_to_failure();
    assert_eq!((finished.status.code(), &*finished.stdout), (Some(7), "asked\n"), "{finished}");
    assert!(finished.stderr.starts_with("ferrule: the command failed on host2"), "{finished}");
}

/// Both end while the launcher is stopped, as they might while it starts other hosts' commands.
#[test]
fn the_first_failure_is_the_earliest_and_not_the_lowest_rank() {
    let line = r#"((FERRULE_RANK)) && echo $$ >$1/pid; echo $$
        until [[ -e $1/go ]]; do sleep 0.01; done; ((FERRULE_RANK)) && exit 5
        while [[ -e /proc/$(cat $1/pid) ]]; do sleep 0.01; done; sleep 0.2; exit 9"#;
    let folder = scratch_dir();
    let mut launcher = script(&machine(), "-n 2", line).arg(folder.path()).spawn();
    let pids = wait_for_lines(&mut launcher, 2);
    launcher.signal(libc::SIGSTOP);
    fs::write(folder.path().join("go"), "").unwrap();
    assert!(wait_until(|| pids.iter().all(|pid| !Path::new("/proc").join(pid).exists())));
    launcher.signal(libc::SIGCONT);
    assert_eq!(launcher.wait().status.code(), Some(5));
}

#[test]
fn a_stalled_reader_of_labelled_lines_delays_no_signal_for_ever() {
    let line =
        r#"exec "$0" cluster -n 2 --label -- sh -c 'echo >&2; exec yes' > >(exec sleep 600)"#;
    let machine = machine();
    let shell = machine.command_as(machine.user, "bash -c").arg(line);
    let mut launcher = shell.arg(prefix().join("bin/ferrule")).spawn();
    launcher.wait_for_output("[host1]");
    // SAFETY: `kill` takes no pointer, and this is our child.
    unsafe { libc::kill(launcher.id() as i32, libc::SIGTERM) };
    assert_eq!(launcher.wait().status.signal(), Some(libc::SIGTERM));
}

#[test]
fn with_keep_going_the_others_finish() {
    let line = "((FERRULE_RANK == 0)) || exit 5; sleep 3; echo finished; exit 6";
    let finished = script(&machine(), "-n 2 --keep-going", line).run_to_failure();
    assert_eq!((finished.status.code(), &*finished.stdout), (Some(5), "finished\n"), "{finished}");
}

#[test]
fn a_signal_or_a_missing_program_gives_the_usual_status() {
    let crashed =
        script(&machine(), "-n 2", "((FERRULE_RANK == 0)) || kill -USR2 $$").spawn().wait();
    assert_eq!(crashed.status.signal(), Some(libc::SIGUSR2), "{crashed}");
    for (program, status) in [("absent-program", 127), ("/etc/passwd", 126)] {
        let finished = machine().cluster("-n 3", program).env("PATH", "/usr/bin").run_to_failure();
        assert_eq!((finished.status.code(), finished.stderr.lines().count()), (Some(status), 1));
    }
}

fn a_killed_host_is_no_failure_while_another_goes_on(kind: Kind) {
    let line = r#"if ((FERRULE_RANK)); then touch $1/up; exec sleep 80; fi
                  until [[ -e $1/up ]]; do sleep 0.01; done; "$0" fault kill host1"#;
    let (options, folder) = (format!("-n 2 {}", kind.option()), scratch_dir());
    script(&machine(), &options, line).arg(folder.path()).run();
    let alone = script(&machine(), &(options + " --head"), r#""$0" fault kill 0"#).spawn().wait();
    assert_eq!(alone.status.signal(), Some(libc::SIGKILL), "{alone}");
}
on_each_kind!(a_killed_host_is_no_failure_while_another_goes_on);

#[derive(Clone, Copy)]
enum End {
    Command,
    /// To the launcher's process group, as from a terminal or a CI runner.
    Group(i32),
    Launcher(i32),
    Agent,
    Supervisor,
}

fn nothing_is_left((kind, end): (Kind, End)) {
    // A daemon that ignores signals, the command, its agent and the supervisor.
    let line = r#"daemon=$(setsid sh -c "trap '' INT TERM HUP; sleep 80 >/dev/null & echo \$!")
        echo $daemon $$ $PPID $(cut -d ' ' -f 4 /proc/$PPID/stat)
        until [[ -e $1/end ]]; do sleep 0.05; done"#;
    let (temporary, shared) = (scratch_dir(), scratch_dir());
    let launcher = script(&machine(), &format!("-n 3 {}", kind.option()), line).arg(shared.path());
    let mut launcher = launcher.env("TMPDIR", temporary.path()).env("XDG_RUNTIME_DIR", "").spawn();
    let lines = wait_for_lines(&mut launcher, 3).join(" ");
    let pids: Vec<i32> = lines.split(' ').map(|pid| pid.parse().unwrap()).collect();
    let files = || fs::read_dir(temporary.path()).unwrap().count();
    assert_eq!((pids.len(), files()), (12, 1));

    // SAFETY: `kill` takes no pointer, and these are our descendants.
    let kill = |pid, signal| assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
    match end {
        End::Command => fs::write(shared.path().join("end"), "").unwrap(),
        End::Group(signal) => launcher.signal(signal),
        End::Launcher(signal) => kill(launcher.id() as i32, signal),
        End::Agent => kill(pids[2], libc::SIGKILL),
        End::Supervisor => kill(pids[3], libc::SIGKILL),
    }
    let finished = launcher.wait();
    let is_gone = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
    };
    let is_clean = || pids.iter().all(is_gone) && files() == 0;
    match end {
        End::Command => assert!(finished.status.success() && is_clean(), "{finished}"),
        End::Group(signal) | End::Launcher(signal) => {
            assert_eq!(finished.status.signal(), Some(signal), "{finished}");
            assert!(is_clean() || signal == libc::SIGKILL && wait_until(is_clean), "{finished}");
        }
        End::Agent | End::Supervisor => {
            assert!(finished.stderr.contains("the cluster has ended"), "{finished}");
            assert!(finished.status.code() == Some(1) && wait_until(is_clean), "{finished}");
        }
    }
}
variants!(nothing_is_left {
    after_the_command: (super::Kind::Isolated, super::End::Command),
    after_ctrl_c: (super::Kind::Isolated, super::End::Group(libc::SIGINT)),
    after_sigterm: (super::Kind::Loopback, super::End::Launcher(libc::SIGTERM)),
    after_sigkill: (super::Kind::Isolated, super::End::Launcher(libc::SIGKILL)),
    after_sigkill_of_the_group: (super::Kind::Loopback, super::End::Group(libc::SIGKILL)),
    after_sigkill_of_an_agent: (super::Kind::Isolated, super::End::Agent),
    after_sigkill_of_the_supervisor: (super::Kind::Isolated, super::End::Supervisor),
});

#[test]
fn commands_that_ignore_ctrl_c_are_killed() {
    let mut launcher = script(&machine(), "-n 2", "trap '' INT; echo $$; exec sleep 80").spawn();
    let pids = wait_for_lines(&mut launcher, 2);
    launcher.signal(libc::SIGINT);
    assert_eq!(launcher.wait().status.signal(), Some(libc::SIGINT));
    assert!(pids.iter().all(|pid| !Path::new("/proc").join(pid).exists()));
}

/// Each command counts its SIGINTs, and host 0 reads the terminal before and after.
#[test]
fn host_0_has_the_terminal_and_each_host_gets_ctrl_c_once() {
    let typist = r#"
import os, pty, sys, termios
pid, terminal = pty.fork()
if pid == 0:
    # An echo could land in the middle of a line.
    modes = termios.tcgetattr(0)
    modes[3] &= ~termios.ECHO
    termios.tcsetattr(0, termios.TCSANOW, modes)
    os.execv(sys.argv[1], sys.argv[1:])
seen = b""
for awaited, count, keys in [(b"ready", 2, b"one\n"), (b"read one", 1, b"\3"), (b"caught", 2, b"two\n"), (b"end", 2, b"")]:
    while seen.count(awaited) < count or not seen.endswith(b"\n"):
        seen += os.read(terminal, 999)
        print(seen, file=sys.stderr)
    os.write(terminal, keys)
print(seen.decode().replace("\r", ""), "status ", os.waitpid(pid, 0)[1], sep="")
"#;
    // Not a shell, which puts its trap off if the signal comes just before `read` blocks.
    let command = r#"
import os, signal
def say(*words):
    os.write(1, " ".join(words).encode() + b"\n")
has_terminal = os.environ["FERRULE_RANK"] == "0"
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
say("ready")
if has_terminal:
    say("read", input())
signal.sigwait([signal.SIGINT])
say("caught")
reply = [input()] if has_terminal else []
if signal.sigtimedwait([signal.SIGINT], 0.1):
    say("caught")
say("end", *reply)
"#;
    let machine = machine();
    let python = machine.command_as(machine.user, "env --default-signal /usr/bin/python3 -c");
    let launcher = python
        .arg(typist)
        .arg(prefix().join("bin/ferrule"))
        .line("cluster -n 2 -- /usr/bin/python3 -c")
        .arg(command);
    let finished = launcher.run();
    let expected = ["caught", "caught", "end", "end two", "read one", "ready", "ready", "status 0"];
    assert_eq!(sorted_lines(&finished), expected);
}

#[test]
fn labelled_lines_stay_whole() {
    let line = r#"for i in {1..200}; do printf %s $FERRULE_RANK; printf '%05000d\n' 0; done
                  echo complaint >&2; printf 'no newline'"#;
    let finished = script(&machine(), "-n 3 --label", line).run();
    for rank in 0..3 {
        let lines = |text: &str| {
            let label = format!("[host{rank}] ");
            text.lines().filter_map(|line| Some(line.strip_prefix(&label)?.to_owned())).collect()
        };
        let mut expected = vec![format!("{rank}{:05000}", 0); 200];
        expected.push("no newline".into());
        let found: [Vec<_>; 2] = [lines(&finished.stdout), lines(&finished.stderr)];
        assert!(found == [expected, vec!["complaint".into()]], "host{rank}: {}", finished.stderr);
    }
    assert_eq!(finished.stdout.lines().count(), 3 * 201);
}

/// `cat` copies with `copy_file_range`, which does not lock the offset that the hosts share.
#[test]
fn hosts_do_not_overwrite_each_other_in_a_file() {
    let (machine, folder) = (machine(), scratch_dir());
    let script = r#"cd "$1"; for rank in 0 1 2 3; do yes $rank | head -c 1000000 >$rank; done
        each='for i in 1 2 3 4; do cat $FERRULE_RANK; cat $FERRULE_RANK >&2; done'
        flags() { grep -h flags /proc/$$/fdinfo/[12]; }
        exec >out 2>err
        before=$(flags); "$0" cluster -n 4 -- sh -c "$each"; test "$(flags)" = "$before"
        "$0" cluster -n 4 -- sh -c "$each" >both 2>&1"#;
    let shell = machine.command_as(machine.user, "sh -ec").arg(script);
    shell.arg(prefix().join("bin/ferrule")).arg(folder.path()).run();
    for (name, lines) in [("out", 2_000_000), ("err", 2_000_000), ("both", 4_000_000)] {
        let bytes = fs::read(folder.path().join(name)).unwrap();
        let counts = b"0123".map(|rank| bytes.iter().filter(|&&byte| byte == rank).count());
        assert_eq!(counts, [lines; 4], "{name}");
    }
}

#[test]
fn only_host_0_has_the_input_and_a_closed_output_ends_all() {
    let machine = machine();
    let pipelines = r#"echo text | "$0" cluster -n 3 --label -- cat
                       "$0" cluster -n 2 --label -- yes 2>/dev/null | head -n 1 | cut -c 9-"#;
    let shell = machine.command_as(machine.user, "sh -c").arg(pipelines);
    assert_eq!(shell.arg(prefix().join("bin/ferrule")).run().stdout, "[host0] text\ny\n");
}

#[test]
fn a_held_cluster_ends_with_its_pipe_or_a_signal() {
    let machine = machine();
    let mut held = tool(&machine, "cluster -n 2 --hold").spawn();
    let folder = wait_for_lines(&mut held, 2).remove(0).replace("FERRULE_CLUSTER=", "--cluster ");
    tool(&machine, &format!("exec {folder} 1 -- true")).run();
    held.signal(libc::SIGTERM);
    held.finish();

    let shell = machine.command_as(machine.user, "sh -c").arg(r#": | "$0" cluster -n 2 --hold"#);
    let finished = shell.arg(prefix().join("bin/ferrule")).run();
    let (folder, hosts) = finished.stdout.split_once('\n').unwrap();
    assert_eq!(hosts, "FERRULE_HOSTS=10.0.0.1,10.0.0.2\n");
    assert!(!Path::new(folder.strip_prefix("FERRULE_CLUSTER=").unwrap()).exists());
}
