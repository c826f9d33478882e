pub(crate) mod rsocket;
