//! Renders a chat template the way transformers does.

use denforge_formats::{Metadata, Result, invalid};

use super::confined;
use super::jinja::Request;
pub use super::jinja::{Chat, Json, Message};
use super::keys::{self, kind};

const ANSWER: &str = "Certainly";

/// `ends` are the texts of the BOS and the EOS token. With `prompts`, the assistant's turn is opened.
pub fn render(template: &str, chat: &Chat, ends: [&str; 2], prompts: bool) -> Result<String> {
    let request = Request { add_generation_prompt: prompts, ..request(template, chat, ends) };
    confined::render(&request).map_err(|failure| invalid!("its chat template fails ({})", failure.cause))
}

fn request(template: &str, chat: &Chat, ends: [&str; 2]) -> Request {
    Request {
        template: template.to_owned(),
        chat: chat.clone(),
        bos_token: ends[0].to_owned(),
        eos_token: ends[1].to_owned(),
        ..Request::default()
    }
}

/// What comes before a user's first message, and what comes after it up to the answer. It is the same on any day.
pub fn frame(template: &str, ends: [&str; 2]) -> Option<[String; 2]> {
    const MESSAGE: &str = "Zyxwv";
    let request = request(template, &Chat::of(vec![Message::new("user", MESSAGE)]), ends);
    let text =
        confined::render(&Request { add_generation_prompt: true, is_timeless: true, ..request }).ok()?;
    text.split_once(MESSAGE).map(|(before, after)| [before.to_owned(), after.to_owned()])
}

/// Fails only for what no dialect of Jinja would take.
pub fn check_syntax(template: &str) -> Result<()> {
    match confined::render(&Request { template: template.to_owned(), ..Request::default() }) {
        Err(failure) if failure.is_syntax => Err(invalid!("its chat template fails ({})", failure.cause)),
        _ => Ok(()),
    }
}

/// A question and its answer, with the BOS and EOS of these keys.
pub fn render_sample(template: &str, metadata: &Metadata) -> Result<String> {
    let tokens: Vec<&str> = metadata.get(keys::TOKENS)?.unwrap_or_default();
    let text_of = |key| tokens.get(keys::token_id(metadata, key)? as usize).copied();
    let ends = [keys::BOS, keys::EOS].map(|key| text_of(key).unwrap_or_default());
    render(
        template,
        &Chat::of(vec![Message::new("user", "Hello"), Message::new("assistant", ANSWER)]),
        ends,
        false,
    )
}

/// The added token with which the template ends an answer.
pub fn closing_token(metadata: &Metadata) -> Result<Option<u32>> {
    let Some(template) = metadata.get(keys::CHAT_TEMPLATE)? else { return Ok(None) };
    let text = render_sample(template, metadata)?;
    let after = text.rsplit_once(ANSWER).map_or("", |(_, after)| after.trim_start());
    let tokens: Vec<&str> = metadata.get(keys::TOKENS)?.unwrap_or_default();
    let kinds: Vec<u32> = metadata.get(keys::TYPES)?.unwrap_or_default();
    let closers = (0_u32..).zip(tokens.iter().zip(kinds)).filter(|(_, (token, kind))| {
        [kind::CONTROL, kind::USER_DEFINED].contains(kind) && !token.is_empty() && after.starts_with(**token)
    });
    Ok(closers.max_by_key(|(_, (token, _))| token.len()).map(|(id, _)| id))
}

/// Fails if the template does. Gives a warning if a token that is no stop token ends its answers.
pub fn check_template(metadata: &Metadata) -> Result<Option<String>> {
    let Some(id) = closing_token(metadata)?.filter(|id| !keys::stops(metadata).contains(id)) else {
        return Ok(None);
    };
    let token = metadata.require::<Vec<&str>>(keys::TOKENS)?[id as usize];
    Ok(Some(format!(
        "the chat template ends a turn with {token} (id {id}), which is not a stop token, so answers may run on; \
         `denforge edit --stop-token` sets them"
    )))
}

#[cfg(test)]
mod tests {
    fn render(template: &str, message: &str, bos: &str, eos: &str) -> denforge_formats::Result<String> {
        super::render(
            template,
            &super::Chat::of(vec![super::Message::new("user", message)]),
            [bos, eos],
            true,
        )
    }

    #[test]
    fn a_template_that_takes_much_memory_in_few_steps_is_an_error() {
        let doubling =
            "{% set n = namespace(s='x') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
        let several = "{{ ['x' * 90000000, 'y' * 90000000, 'z' * 90000000] }}";
        // Only Linux counts memory that has been asked for and is not yet written.
        let brief = cfg!(target_os = "linux").then_some("{{ 'x' * 90000000 }}");
        for greedy in [doubling, several, "{{ 'a\nb' | indent(9999999999) }}"].into_iter().chain(brief) {
            assert!(
                render(greedy, "", "", "").unwrap_err().to_string().contains("over the limit"),
                "{greedy}"
            );
        }
    }

    #[test]
    fn a_template_that_takes_much_time_in_few_steps_is_an_error() {
        let slow = "{% set s = 'x' * 9000000 %}{% for i in range(99999) %}{{ s.count('xx') }}{% endfor %}";
        assert!(render(slow, "", "", "").unwrap_err().to_string().contains("over the limit"));
    }

    #[test]
    fn python_methods_block_trimming_and_training_tags_work() {
        let template = "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}[{{ m.role.upper() }}] \
                        {{ m['content'].strip() }}{% endgeneration %}{% endfor %}{% if add_generation_prompt %}>{% endif %}";
        assert_eq!(render(template, " hi ", "<s>", "</s>").unwrap(), "<s>\n[USER] hi>");
    }

    #[test]
    fn json_is_written_as_python_writes_it() {
        let template =
            "{% set x = {'b': [1, '<é>'], 'a': none} %}{{ x | tojson }} {{ x.b | tojson(indent=1) }}";
        let expected = "{\"b\": [1, \"<é>\"], \"a\": null} [\n 1,\n \"<é>\"\n]";
        assert_eq!(render(template, "", "", "").unwrap(), expected);
    }

    #[test]
    fn a_frame_has_a_fixed_date() {
        let template = "{{ strftime_now('%Y-%m-%d') }}<{{ messages[0].content }}>{{ add_generation_prompt }}";
        assert_eq!(super::frame(template, ["", ""]).unwrap()[0], "2025-06-15<");
        assert_eq!(super::frame("{{ raise_exception('no') }}", ["", ""]), None);
    }

    #[test]
    fn a_template_that_raises_or_never_ends_is_an_error() {
        let raised = render("{{ raise_exception('no users') }}", "", "", "").unwrap_err();
        assert!(raised.to_string().contains("no users"));
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(render(endless, "", "", "").unwrap_err().to_string().contains("fuel"));
    }
}
