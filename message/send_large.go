package message

// minPull is the size below which registering memory and waiting for the
// receiver cost more than copying through the ring.
const minPull = 256 << 10

// takeShared returns a shared buffer, or a space with no bytes if there is none to be had.
func (s *sender) takeShared(n int) (space, error) {
	if err := s.flush(); err != nil || s.files == nil {
		return space{}, err
	}
	slot, bytes, err := s.shared.Take(n, s.files)
	return space{bytes, inShared, slot}, s.fail(err)
}

func (s *sender) reserveLarge(n int) (space, error) {
	shared, err := s.takeShared(n)
	if err != nil {
		return space{}, err
	}
	if shared.bytes != nil {
		return shared, nil
	}
	b := s.heap.take()
	if cap(b) < n {
		b = s.heap.grow(b, n)
	}
	return space{bytes: b[:n:n], home: inHeap}, nil
}

func (s *sender) sendLarge(p []byte) error {
	shared, err := s.takeShared(len(p))
	if err != nil {
		return err
	}
	if shared.bytes == nil {
		return s.sendPieces(p)
	}
	copy(shared.bytes, p)
	return s.sendShared(shared.slot, shared.bytes)
}

// sendShared hands over p, the start of a slot's buffer, and ends its loan.
func (s *sender) sendShared(slot int, p []byte) error {
	// The frame's place comes first, so that no file is sent without its frame.
	body, err := s.room(sharedBody, 0)
	if err != nil {
		s.shared.Release(slot)
		return err
	}
	isNew, err := s.shared.Pass(slot, s.files)
	if err != nil { // such as too many descriptors in flight
		defer s.shared.Release(slot)
		return s.sendPieces(p)
	}
	h := header{length: sharedBody, kind: kindShared, sum: s.sum(p)}
	if isNew {
		h.flags = flagNew
	}
	wire.PutUint32(body, uint32(len(p)))
	wire.PutUint32(body[4:], uint32(slot))
	s.queue(h)
	if err = s.flush(); err == nil {
		s.paths.shared.Add(1)
	}
	s.shared.Sent(slot, s.files.Written())
	return err
}

// sendPieces has the peer pull as much of p as can be exposed, and copies the rest.
func (s *sender) sendPieces(p []byte) error {
	sum, size := s.sum(p), len(p)
	for s.remote != nil && size >= minPull && len(p) > 0 {
		n, err := s.offer(p, sum)
		if err != nil {
			return s.fail(err)
		}
		if n == 0 {
			break
		}
		p = p[n:]
	}
	if len(p) > 0 || size == 0 {
		if _, err := s.room(0, 0); err != nil {
			return err
		}
		header{length: uint32(len(p)), kind: kindBytes, sum: sum}.put(s.window[s.queued:][:s.header])
		s.queued += s.header // the body follows outside the window
		if err := s.flush(); err != nil {
			return err
		}
		if _, err := s.stream.Write(p); err != nil {
			return s.fail(err)
		}
	}
	s.paths.countPieces(len(p) < size)
	return nil
}

// offer exposes a prefix of p until the peer has pulled it, and returns its
// length: 0 if no memory could be locked.
func (s *sender) offer(p []byte, sum uint64) (int, error) {
	body, err := s.room(remoteBody, 0)
	if err != nil {
		return 0, err
	}
	region, n, revoke, err := s.remote.Expose(p)
	if err != nil {
		return 0, nil //nolint:nilerr // the bytes can still go through the ring
	}
	defer revoke()
	h := header{length: remoteBody, kind: kindRemote, sum: sum}
	if n < len(p) {
		h.flags = flagMore
	}
	wire.PutUint32(body, uint32(n))
	wire.PutUint32(body[4:], region.Key)
	wire.PutUint64(body[8:], region.Address)
	s.queue(h)
	if err := s.flush(); err != nil {
		return 0, err
	}
	return n, s.remote.AwaitRead(s.remote.Written())
}
