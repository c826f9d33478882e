//! What is generated from the definition of the command line.

use std::io::{self, Write};

use clap::{Arg, Command};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::failure::Exit;

pub fn completions(mut command: Command, shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "ucma", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// One page for all commands.
pub fn manual(command: Command) -> io::Result<String> {
    let command = built(command);
    let (program, mut page) = (Man::new(command.clone()), Vec::new());
    program.render_title(&mut page)?;
    program.render_name_section(&mut page)?;
    program.render_synopsis_section(&mut page)?;
    program.render_options_section(&mut page)?;
    for subcommand in command.get_subcommands() {
        let hide_shared = |arg: Arg| if is_shared(&arg) { arg.hide(true) } else { arg };
        let (man, mut part) = (Man::new(subcommand.clone().mut_args(hide_shared)), Vec::new());
        man.render_synopsis_section(&mut part)?;
        man.render_description_section(&mut part)?;
        man.render_options_section(&mut part)?;
        writeln!(page, ".SH \"UCMA {}\"", subcommand.get_name().to_uppercase())?;
        for line in String::from_utf8_lossy(&part).lines() {
            writeln!(page, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
        }
    }
    writeln!(page, ".SH \"EXIT STATUS\"\n.TP\n0\nSuccess")?;
    for exit in Exit::ALL {
        writeln!(page, ".TP\n{}\n{}", exit as u8, exit.meaning())?;
    }
    writeln!(page, ".SH \"SEE ALSO\"\n.BR rping (1),\n.BR rdma (8),\n.BR rdma_cm (7)")?;
    Ok(String::from_utf8_lossy(&page).into_owned())
}

/// Every command, argument and exit code, sorted, one on each line and without help text.
pub fn listing(command: Command) -> String {
    let command = built(command);
    let mut lines: Vec<_> = command.get_arguments().map(|arg| format!("ucma {}", describe(arg))).collect();
    for subcommand in command.get_subcommands() {
        let name = format!("ucma {}", subcommand.get_name());
        let own = subcommand.get_arguments().filter(|arg| !is_shared(arg));
        lines.extend(own.map(|arg| format!("{name} {}", describe(arg))));
        lines.push(name);
    }
    lines.extend(Exit::ALL.map(|exit| format!("exit {} {}", exit as u8, exit.name())));
    lines.sort();
    lines.join("\n")
}

fn built(command: Command) -> Command {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    command
}

fn is_shared(arg: &Arg) -> bool {
    arg.is_global_set() || arg.get_id() == "help"
}

fn describe(arg: &Arg) -> String {
    let mut words = vec![arg.to_string()];
    words.extend(arg.get_short().map(|short| format!("short=-{short}")));
    if arg.get_action().takes_values() {
        let values: Vec<_> =
            arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
        words.extend((!values.is_empty()).then(|| format!("values={}", values.join(","))));
        words.extend(arg.get_default_values().iter().map(|value| format!("default={}", value.display())));
    }
    words.join(" ")
}
