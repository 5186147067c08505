//! Where no limits can be set on a process, a template is bound by its fuel alone.

use super::jinja::{Failure, Request};

pub fn render(request: &Request) -> Result<String, Failure> {
    request.render()
}
