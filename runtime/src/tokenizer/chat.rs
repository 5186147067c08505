//! Renders a chat template the way transformers does.

use denforge_formats::{Metadata, Result, invalid};
use minijinja::{Environment, Error, ErrorKind, context};
use serde::Serialize;

use super::confined;
use super::keys::{self, kind};

/// Instructions that a template may run; real ones need a few thousand.
const FUEL: u64 = 2_000_000;

/// What a template may add to the messages.
const MAX_ADDED_BYTES: usize = 1 << 20;

#[derive(Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.to_owned(), content: content.to_owned() }
    }
}

/// `ends` are the texts of the BOS and the EOS token. With `prompts`, the assistant's turn is opened.
pub fn render(template: &str, messages: &[Message], ends: [&str; 2], prompts: bool) -> Result<String> {
    let limit = MAX_ADDED_BYTES + 4 * messages.iter().map(|message| message.content.len()).sum::<usize>();
    let work = || match render_here(template, messages, ends, prompts) {
        Ok(text) if text.len() > limit => Err(format!("it writes over the limit of {limit} bytes")),
        rendered => rendered.map_err(|error| error.to_string().chars().take(400).collect()),
    };
    confined::run(work).map_err(|cause| invalid!("its chat template fails ({cause})"))
}

/// Renders a question and its answer. Gives a warning if a token that is no stop token ends that answer.
pub fn check_template(metadata: &Metadata) -> Result<Option<String>> {
    const ANSWER: &str = "Certainly";
    let Some(template) = metadata.get(keys::CHAT_TEMPLATE)? else { return Ok(None) };
    let tokens: Vec<&str> = metadata.get(keys::TOKENS)?.unwrap_or_default();
    let kinds: Vec<u32> = metadata.get(keys::TYPES)?.unwrap_or_default();
    let id = |key| metadata.get::<u32>(key).ok().flatten();
    let ends = [keys::BOS, keys::EOS]
        .map(|key| id(key).and_then(|id| tokens.get(id as usize).copied()).unwrap_or(""));
    let text =
        render(template, &[Message::new("user", "Hello"), Message::new("assistant", ANSWER)], ends, false)?;
    let after = text.rsplit_once(ANSWER).map_or("", |(_, after)| after.trim_start());
    let closers = (0_u32..).zip(tokens.iter().zip(kinds)).filter(|(_, (token, kind))| {
        [kind::CONTROL, kind::USER_DEFINED].contains(kind) && !token.is_empty() && after.starts_with(**token)
    });
    let mut stops: Vec<u32> = metadata.get(keys::STOP_IDS)?.unwrap_or_default();
    stops.extend(keys::STOPS.into_iter().filter_map(id));
    let closer = closers.max_by_key(|(_, (token, _))| token.len()).filter(|(id, _)| !stops.contains(id));
    Ok(closer.map(|(id, (token, _))| {
        format!(
            "the chat template ends a turn with {token} (id {id}), which is not a stop token, so answers may run on; \
             `denforge edit --stop-token` sets them"
        )
    }))
}

fn render_here(
    template: &str,
    messages: &[Message],
    [bos_token, eos_token]: [&str; 2],
    add_generation_prompt: bool,
) -> Result<String, Error> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| -> Result<String, Error> {
        jiff::fmt::strtime::format(&format, &jiff::Zoned::now())
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    // These tags only mark text for training.
    let mut template = template.to_owned();
    for (tag, neutral) in [(" generation ", " if true "), (" endgeneration ", " endif ")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            template = template.replace(&format!("{open}{tag}{close}"), &format!("{open}{neutral}{close}"));
        }
    }
    environment.render_str(&template, context! { messages, bos_token, eos_token, add_generation_prompt })
}

#[cfg(test)]
mod tests {
    fn render(template: &str, message: &str, bos: &str, eos: &str) -> denforge_formats::Result<String> {
        super::render(template, &[super::Message::new("user", message)], [bos, eos], true)
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_template_that_takes_much_memory_in_few_steps_is_an_error() {
        let doubling =
            "{% set n = namespace(s='x') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
        for greedy in [doubling, "{{ 'x' * 90000000 }}", "{{ 'a\nb' | indent(9999999999) }}"] {
            assert!(
                render(greedy, "", "", "").unwrap_err().to_string().contains("over the limit"),
                "{greedy}"
            );
        }
    }

    #[test]
    fn python_methods_block_trimming_and_training_tags_work() {
        let template = "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}[{{ m.role.upper() }}] \
                        {{ m['content'].strip() }}{% endgeneration %}{% endfor %}{% if add_generation_prompt %}>{% endif %}";
        assert_eq!(render(template, " hi ", "<s>", "</s>").unwrap(), "<s>\n[USER] hi>");
    }

    #[test]
    fn a_template_that_raises_or_never_ends_is_an_error() {
        let raised = render("{{ raise_exception('no users') }}", "", "", "").unwrap_err();
        assert!(raised.to_string().contains("no users"));
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(render(endless, "", "", "").unwrap_err().to_string().contains("fuel"));
    }
}
