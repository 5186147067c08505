//! Renders a chat template the way transformers does.

use denforge_formats::{Result, invalid};
use minijinja::{Environment, Error, ErrorKind, context};

/// Instructions that a template may run; real ones need a few thousand.
const FUEL: u64 = 2_000_000;

pub fn render(template: &str, message: &str, bos_token: &str, eos_token: &str) -> Result<String> {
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
    let messages = [context! { role => "user", content => message }];
    environment
        .render_str(&template, context! { messages, bos_token, eos_token, add_generation_prompt => true })
        .map_err(|error| {
            invalid!("its chat template fails ({error}); leave out --chat and format the prompt yourself")
        })
}

#[cfg(test)]
mod tests {
    use super::render;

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
