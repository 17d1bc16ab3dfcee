//! RU queue pairs against the scripted UET peer of `tests/uet`, which shares no code with Ferrule.

use crate::harness::{Host, Link, c_program, checkout, prefix, scratch_dir, variants};

/// Runs files of tests under Debian's pytest, as root, since the peer needs a raw socket.
fn pytest(files: &str) {
    let (host, temp) = (Host::new(Link::Auto), scratch_dir());
    (host.command("env -C").arg(checkout().join("tests/uet")))
        .line("python3 -B -m pytest -p no:cacheprovider -W error --maxfail 3 --basetemp")
        .arg(temp.path().join("pytest"))
        .line(files)
        .env("PATH", format!("{}/bin:/usr/sbin:/usr/bin:/sbin:/bin", prefix().display()))
        .env("RU_DRIVER", c_program("ru-driver"))
        .env("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        .run();
}
variants!(pytest {
    initiator: "test_initiator.py",
    target: "test_target.py test_shared_pdc.py",
    captures: "test_peer.py test_captures.py",
    encryption: "test_tss.py",
    idle: "test_idle.py",
});
