//! `prefetch` and `with_thread_pool`, which change where their input is made and nothing else.

use crate::Result;
use crate::exec::Pool;
use crate::plan::{Dataset, Env, Lane, Node, Op, Options, Site, Traits};

pub fn prefetch(input: Dataset, buffer_size: i64, options: Options) -> Result<Dataset> {
    let elements = super::count("buffer_size", buffer_size)?.unwrap_or(0);
    Node::new(Prefetch { elements: elements as usize }, vec![input], options)
}

pub fn with_thread_pool(input: Dataset, pool: Pool, options: Options) -> Result<Dataset> {
    Node::new(WithPool { pool }, vec![input], options)
}

fn traits(ahead: usize) -> Traits {
    Traits {
        transparent: true,
        heavy: true,
        ahead: Some(ahead),
        keeps_steps: true,
        divisible: true,
        ..Traits::default()
    }
}

struct Prefetch {
    elements: usize,
}

impl Op for Prefetch {
    fn kind(&self) -> &'static str {
        "prefetch"
    }

    fn traits(&self) -> Traits {
        traits(self.elements)
    }

    fn arguments(&self) -> String {
        if self.elements == 0 { String::new() } else { self.elements.to_string() }
    }

    fn environment(&self, env: &mut Env) {
        env.prefetching = true;
    }

    /// Functions that were bound to the reading thread get one thread, so they are still called in order.
    fn lane(&self, site: &Site, inputs: Lane) -> Lane {
        match inputs.bound && !site.env.inline {
            true => Lane { bound: false, pool: Some(site.private_pool(1)), ..inputs },
            false => inputs,
        }
    }
}

struct WithPool {
    pool: Pool,
}

impl Op for WithPool {
    fn kind(&self) -> &'static str {
        "with_thread_pool"
    }

    fn traits(&self) -> Traits {
        traits(0)
    }

    fn arguments(&self) -> String {
        format!("{} threads named {:?}", self.pool.size(), self.pool.name())
    }

    fn environment(&self, env: &mut Env) {
        env.pool = Some(self.pool.clone());
    }
}
