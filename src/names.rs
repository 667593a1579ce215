//! One name for each choice, on the command line and in messages.

/// Shows an enum's variants as clap parses them.
macro_rules! display_as_parsed {
    ($choice:ty) => {
        impl std::fmt::Display for $choice {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(clap::ValueEnum::to_possible_value(self).ok_or(std::fmt::Error)?.get_name())
            }
        }
    };
}
pub(crate) use display_as_parsed;
