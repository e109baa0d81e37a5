package transfer

import (
	"github.com/ringlane/ringlane/internal/side"
	"github.com/ringlane/ringlane/transport"
)

// owner is the state with which this end serves its regions to a peer.
type owner struct {
	host *side.Host // the reader's
	// domain holds the regions that this peer has shown handles for, and no others.
	domain   side.Domain
	attached map[*Region]struct{} // guarded by the peer's mu
}

// authorize returns the region of a read or write, if the request is allowed.
func (p *Peer) authorize(h header, need Access) (*Region, uint8) {
	r := p.engine.region(h.token)
	switch {
	case r == nil || r.users.isShut():
		return nil, statusStale
	case r.handle.access()&need == 0:
		return nil, statusAccess
	case h.number > uint64(r.handle.size()) || uint64(h.length) > uint64(r.handle.size())-h.number:
		return nil, statusRange
	}
	return r, statusOK
}

// answer queues the reply to a request.
func (p *Peer) answer(request header, status uint8, body []byte, source *Region) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := &p.stream
	if p.closing { // the writer is leaving
		return nil
	}
	if s.owed++; s.owed > maxRequests {
		return violation("more than %d requests ahead of their replies", maxRequests)
	}
	s.replies.push(reply{header{kind: kindReply, code: status}, body, source})
	// Replying to each write of a batch by itself would cost both ends a system call and a wake-up.
	if request.kind != kindWrite || request.code != moreFollows {
		s.output.Signal()
	}
	return nil
}

func (r *reader) serveRead(h header) error {
	region, status := r.authorize(h, RemoteRead)
	if region == nil {
		return r.answer(h, status, nil, nil)
	}
	return r.answer(h, statusOK, region.memory.Bytes[h.number:][:h.length], region)
}

func (r *reader) serveWrite(h header) (err error) {
	region, status := r.authorize(h, RemoteWrite)
	if region == nil {
		err = r.skip(int(h.length))
	} else {
		var whole bool
		if whole, err = r.receive(destination{region: region, offset: h.number}, int(h.length)); !whole {
			status = statusStale
		}
	}
	if err != nil {
		return err
	}
	return r.answer(h, status, nil, nil)
}

func (p *Peer) serveAttach(h header) error {
	r := p.engine.region(h.token)
	if r == nil || !r.hold() {
		return p.answer(h, statusStale, nil, nil)
	}
	defer r.release() // so that a revocation follows the reply
	if h.number != uint64(r.handle.size()) || Access(h.code&^wantFile) != r.handle.access() {
		return p.answer(h, statusDamaged, nil, nil)
	}
	g := p.grant(r, h.code&wantFile != 0)
	r.setAttached(p, true)
	p.mu.Lock()
	p.owner.attached[r] = struct{}{}
	p.mu.Unlock()
	return p.answer(h, statusOK, g.encode(), nil)
}

// grant gives the peer a region's file, or pins the region for each of its rails.
func (p *Peer) grant(r *Region, wantsFile bool) (g grant) {
	host := p.owner.host
	if host == nil || r.handle.access() == 0 {
		return g
	}
	if socket := host.Socket(); socket != nil && wantsFile {
		err := r.noFile
		if r.file != nil {
			err = socket.SendFile(r.file)
			g.file = err == nil
		}
		if err != nil {
			g.reason = reasonOf(err)
		}
	}
	var access side.Access
	if r.handle.access()&RemoteRead != 0 {
		access |= side.PeerReads
	}
	if r.handle.access()&RemoteWrite != 0 {
		access |= side.PeerWrites
	}
	for _, rail := range host.Rails() {
		if key, err := r.memory.Pin(rail.Card, access); err != nil {
			g.reason = reasonOf(err)
		} else {
			g.keys = append(g.keys, railKey{rail.ID, key})
		}
	}
	return g
}

// revoke tells the peer to drop its mapping or keys of a closed region.
func (p *Peer) revoke(r *Region) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.owner.attached, r)
	p.stream.replies.push(reply{header: header{kind: kindRevoke, token: r.handle.token()}})
	p.stream.output.Signal()
}

func (p *Peer) serveAsk(h header) error {
	if err := p.listen(); err != nil {
		return p.answer(h, statusDeclined, reasonOf(err), nil)
	}
	return p.answer(h, statusOK, p.owner.host.Invitation(true), nil)
}

// listen makes sure that there is a host which the peer can dial.
func (p *Peer) listen() (err error) {
	o := &p.owner
	place, err := side.Locate(p.conn)
	if err != nil {
		return err
	}
	if o.host != nil {
		if o.host.Link == transport.LinkRDMA && place.Link == transport.LinkRDMA { // its other rails are in use
			return nil
		}
		o.host.Close()
	}
	domain := &o.domain
	if p.engine.config.TrustPeers {
		domain = &p.engine.trusted
	}
	o.host, err = place.Listen(side.RailConfig{Domain: domain, Target: true}, p.engine.config.Devices)
	return err
}

func (p *Peer) serveFence(h header) error {
	if host := p.owner.host; host != nil {
		host.Fence(uint32(h.number))
	}
	return p.answer(h, statusOK, nil, nil)
}

// closeOwner follows the end of the reader.
func (p *Peer) closeOwner() {
	if p.owner.host != nil {
		p.owner.host.Close()
	}
	p.owner.domain.Close()
	p.mu.Lock()
	attached := p.owner.attached
	p.owner.attached = nil
	p.mu.Unlock()
	for r := range attached {
		r.setAttached(p, false)
	}
}
