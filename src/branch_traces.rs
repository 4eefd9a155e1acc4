//! The options of `tacit harden --defense branch-trace`.

use std::path::PathBuf;

use tacit_harden::{FurtherInput, TraceOptions};

/// The options whose values are arguments of the program.
pub const OPTIONS_WITH_ARGUMENTS: [&str; 2] = ["--input", "--mode"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum KeySizes {
    Public,
    Secret,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Branch traces")]
pub struct BranchTraceArgs {
    /// This is the crypto code, with all that it calls [default: what runs while secrets are in use]
    #[arg(long, value_name = "MODULE|FUNCTION")]
    crypto: Vec<String>,
    /// Also train with these arguments; branches that then go another way stall
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true, value_parser = parse_input)]
    input: Vec<FurtherInput>,
    /// Also train with these arguments, as a mode with traces of its own, such as a key size
    #[arg(long, value_name = "NAME=ARGS", value_parser = parse_mode)]
    mode: Vec<FurtherInput>,
    /// Another secret like the one in --secret-file, where tacit cannot make one up; one for each
    #[arg(long, value_name = "FILE")]
    other_secret: Vec<PathBuf>,
    /// What taint calls secret but all secrets agree on, as a key's length [default: public for a DER or PEM key]
    #[arg(long, value_name = "public|secret", hide_possible_values = true)]
    key_sizes: Option<KeySizes>,
}

fn words(text: &str) -> Result<Vec<String>, &'static str> {
    shlex::split(text).ok_or("a quote is not closed")
}

fn parse_input(text: &str) -> Result<FurtherInput, &'static str> {
    Ok(FurtherInput::new(None, words(text)?))
}

fn parse_mode(text: &str) -> Result<FurtherInput, &'static str> {
    let (name, arguments) =
        text.split_once('=').filter(|it| !it.0.is_empty()).ok_or("it must start with a name and =")?;
    Ok(FurtherInput::new(Some(name), words(arguments)?))
}

impl BranchTraceArgs {
    pub fn options(&self) -> TraceOptions {
        let mut options = TraceOptions::default();
        options.crypto = self.crypto.clone();
        options.inputs = [&self.input[..], &self.mode].concat();
        options.other_secrets = self.other_secret.clone();
        options.sizes_are_public = self.key_sizes.map(|sizes| sizes == KeySizes::Public);
        options
    }
}
