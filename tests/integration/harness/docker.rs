//! Containers of the Dockerfile's image, on internal networks. All are removed when dropped.

use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use super::install::{Lock, fingerprint, succeed, work_dir};
use super::{Host, Link, Run, checkout, package, scratch_dir};

/// Builds the Dockerfile with the .deb. Call it before taking [`super::both_cores`].
pub fn image() -> &'static str {
    static IMAGE: LazyLock<String> = LazyLock::new(|| {
        let base = env::var("FERRULE_TEST_BASE_IMAGE").expect("run the tests with scripts/test");
        let (context, deb) = (scratch_dir(), package(".deb"));
        let build = context.path().join("build");
        fs::create_dir(&build).unwrap();
        fs::copy(&deb, build.join(deb.file_name().unwrap())).unwrap();
        for file in ["Dockerfile", ".dockerignore"] {
            fs::copy(checkout().join(file), context.path().join(file)).unwrap();
        }

        let _lock = Lock::take("image");
        let tag = format!("ferrule-test-image:{}", fingerprint(work_dir()));
        let id = || docker(&format!("images --quiet {tag}"));
        let previous = id();
        // The network is for apt alone, which then reaches the mirror as it does on this machine.
        let line = format!("build --force-rm --network host --build-arg BASE={base} --tag {tag}");
        succeed(Command::new("docker").args(line.split_whitespace()).arg(context.path()));
        if id() != previous {
            remove(&format!("rmi {previous}"));
        }
        tag
    });
    &IMAGE
}

/// Runs `docker` with the words of `line`, and returns what it printed.
#[track_caller]
pub fn docker(line: &str) -> String {
    succeed(Command::new("docker").args(line.split_whitespace())).trim().to_owned()
}

/// Cleaning up must not hide the failure that led to it.
fn remove(line: &str) {
    let _ = Command::new("docker").args(line.split_whitespace()).output();
}

pub fn unique_name() -> String {
    format!("ferrule-test-{:08x}", fastrand::u32(..))
}

/// A network with no way out.
pub struct InternalNetwork {
    pub name: String,
}

impl InternalNetwork {
    pub fn create() -> Self {
        let name = unique_name();
        docker(&format!("network create --internal {name}"));
        Self { name }
    }
}

impl Drop for InternalNetwork {
    fn drop(&mut self) {
        remove(&format!("network rm {}", self.name));
    }
}

/// An idle container to run commands in. It sees the tests' programs and scratch folders.
pub struct Container {
    pub name: String,
    /// Where the Docker client runs.
    host: Host,
}

impl Container {
    /// `network` is the value of `--network`, and `options` are others for `docker run`.
    pub fn start(network: &str, options: &str) -> Self {
        let container = Self { name: unique_name(), host: Host::new(Link::Auto) };
        let (name, shared) = (&container.name, work_dir().display());
        // It goes by itself if the tests are killed.
        docker(&format!(
            "run --detach --rm --name {name} --network {network} --volume {shared}:{shared} \
             {options} {} sleep 600",
            image()
        ));
        container
    }

    pub fn address(&self) -> String {
        let format = "{{range.NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
        docker(&format!("inspect --format {format} {}", self.name))
    }

    /// A command as the image runs it.
    pub fn command(&self, line: &str) -> Run {
        self.host.command("docker exec").arg(&self.name).line(line)
    }

    /// A command under `ferrule run`, with no setting but where its counters go.
    pub fn ferrule(&self, line: &str) -> Run {
        self.command("ferrule run --stats-dir").arg_stats_dir().begin_command().line(line)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        remove(&format!("rm --force {}", self.name));
    }
}
