package transport

// Reserve lends n bytes of the send ring to fill in place, waiting for room
// until the write deadline. They hold stale bytes of this connection.
// [Conn.Commit] sends them. Above [Conn.MaxLoan] the error matches
// [bufio.ErrBufferFull]. See [Conn] for the rules of loans.
func (c *Conn) Reserve(n int) ([]byte, error) {
	p, err := c.carrier.Reserve(n)
	return p, c.result("write", err)
}

// Commit sends the first n reserved bytes and ends the loan; 0 only ends it.
// On the tcp link this is the write, and may wait; if it fails there, part of
// the bytes may have gone.
func (c *Conn) Commit(n int) error { return c.result("write", c.carrier.Commit(n)) }

// Peek lends the next n bytes of the receive ring without consuming them,
// waiting until the read deadline. As with [bufio.Reader.Peek], fewer come with
// the reason why. Above [Conn.MaxLoan] it lends nothing, and the error matches
// [bufio.ErrBufferFull]. See [Conn] for the rules of loans.
func (c *Conn) Peek(n int) ([]byte, error) {
	p, err := c.carrier.Peek(n)
	return p, c.result("read", err)
}

// Discard consumes the next n bytes, waiting for those that have not arrived,
// and ends the loan. If it consumes fewer, it also returns why.
func (c *Conn) Discard(n int) (int, error) {
	n, err := c.carrier.Discard(n)
	return n, c.result("read", err)
}

// Buffered returns how many bytes are known to be readable without waiting. It
// may exceed [Conn.MaxLoan]. It does not end a loan.
func (c *Conn) Buffered() int { return c.carrier.Buffered() }

// MaxLoan returns the most that Reserve and Peek lend: at least 16 KiB, and
// constant for the connection.
func (c *Conn) MaxLoan() int { return c.carrier.MaxLoanSize() }
