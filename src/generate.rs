//! `tacit generate`: prints the files that go with an installation.

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::output::print;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Product {
    /// tacit.h, for marking secrets in C and C++
    Header,
    /// The manual page
    Man,
    /// Completions for bash
    Bash,
    /// Completions for fish
    Fish,
    /// Completions for zsh
    Zsh,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacit generate header > tacit.h
  tacit generate bash > ~/.local/share/bash-completion/completions/tacit
  tacit generate man | man -l -")]
pub struct GenerateArgs {
    /// What to print
    what: Product,
}

pub fn run(arguments: &GenerateArgs, mut tacit: Command) -> Result<()> {
    let mut text = Vec::new();
    let mut complete =
        |shell: Shell, text: &mut Vec<u8>| clap_complete::generate(shell, &mut tacit, "tacit", text);
    match arguments.what {
        Product::Header => text.extend(include_bytes!("../samples/tacit.h")),
        Product::Bash => complete(Shell::Bash, &mut text),
        Product::Fish => complete(Shell::Fish, &mut text),
        Product::Zsh => complete(Shell::Zsh, &mut text),
        Product::Man => return print(&manual(tacit)?),
    }
    print(&String::from_utf8_lossy(&text))
}

/// One page, with a section for each subcommand.
fn manual(tacit: Command) -> Result<String> {
    let mut tacit = tacit.disable_help_subcommand(true);
    tacit.build();
    let (mut page, main) = (Vec::new(), Man::new(tacit.clone()));
    main.render_title(&mut page)?;
    main.render_name_section(&mut page)?;
    main.render_synopsis_section(&mut page)?;
    let mut page = String::from_utf8(page)?;
    for subcommand in tacit.get_subcommands() {
        let (mut body, man) = (Vec::new(), Man::new(subcommand.clone()));
        man.render_description_section(&mut body)?;
        man.render_synopsis_section(&mut body)?;
        man.render_options_section(&mut body)?;
        page += &format!(".SH \"TACIT {}\"\n", subcommand.get_name().to_uppercase());
        page += &String::from_utf8(body)?.replace("\n.SH ", "\n.SS ");
        let examples = subcommand.get_after_help().map(ToString::to_string).unwrap_or_default();
        page += &format!(".PP\n.nf\n{}\n.fi\n", examples.replace('\\', "\\e").replace('-', "\\-"));
    }
    Ok(page + ".SH \"EXIT STATUS\"\n0 if done or clean, 1 if a check failed, 2 after an error.\n")
}
