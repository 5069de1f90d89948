"""Guards the TCP ports that a wire's library opens, and looks at its sockets."""
