package transport

// Reserve lends n bytes to fill in place, which [Conn.Commit] then sends. On a
// fast link they are usually part of the send ring, and Reserve waits for room
// until the write deadline. They hold stale bytes of this connection. If n is
// above [Conn.MaxLoan], the error matches [bufio.ErrBufferFull]. See [Conn] for
// the rules of loans.
func (c *Conn) Reserve(n int) ([]byte, error) {
	p, err := c.stream.Reserve(n)
	return p, c.result("write", err)
}

// Commit sends the first n reserved bytes and ends the loan; 0 only ends it.
// Bytes in the send ring go at once. Otherwise, as on tcp, Commit is a Write: it
// may wait, and if it fails, part of the bytes may have gone.
func (c *Conn) Commit(n int) error { return c.result("write", c.stream.Commit(n)) }

// Peek lends the next n bytes without consuming them, and waits for them until
// the read deadline. If it returns fewer than n bytes, it also returns an error
// that explains why. If n is above [Conn.MaxLoan] it lends nothing, and the error
// matches [bufio.ErrBufferFull]. See [Conn] for the rules of loans.
func (c *Conn) Peek(n int) ([]byte, error) {
	p, err := c.stream.Peek(n)
	return p, c.result("read", err)
}

// Discard consumes the next n bytes, waiting for those that have not arrived,
// and ends the loan. If it consumes fewer, it also returns an error that explains why.
func (c *Conn) Discard(n int) (int, error) {
	n, err := c.stream.Discard(n)
	return n, c.result("read", err)
}

// Buffered returns how many bytes are known to be readable without waiting. It
// may exceed [Conn.MaxLoan]. It does not end a loan.
func (c *Conn) Buffered() int { return c.stream.Buffered() }

// MaxLoan returns the most that Reserve and Peek lend. It is at least 16 KiB, and
// never changes for a connection. A loan of more than half the ring in
// [Conn.Route] is served from a buffer, at the cost of a copy.
func (c *Conn) MaxLoan() int { return c.stream.MaxLoan() }
