//go:build linux

package main

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// maxSize is the most that a server can make us allocate.
const maxSize = 4 << 20

func fetch(ctx context.Context, id *cm.ID, addr cm.Addr) (text []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := id.Resolve(ctx, cm.Addr{}, addr); err != nil {
		return nil, err
	}
	err = withQueues(id, 0, func(q queues) error {
		server, err := id.Connect(ctx, cm.Params{InitiatorDepth: 1})
		if err != nil {
			return err
		}
		var remote region
		if _, err := binary.Decode(server.PrivateData, binary.BigEndian, &remote); err != nil || remote.Size == 0 || remote.Size > maxSize {
			return fmt.Errorf("%v offers no text of 1 to %d bytes; is it \"read serve\"?", addr, maxSize)
		}
		mr, err := q.pd.AllocMR(int(remote.Size), verbs.LocalWrite)
		if err != nil {
			return err
		}
		defer mr.Close()

		if _, err := q.qp.PostSend([]verbs.SendWR{{
			Op:         verbs.OpRead,
			Flags:      verbs.Signaled,
			SGL:        []verbs.SGE{mr.SGEOf(mr.Bytes())},
			RemoteAddr: remote.Addr,
			RKey:       remote.Key,
		}}); err != nil {
			return err
		}
		var done [1]verbs.WC
		if _, err := q.cq.Wait(ctx, done[:]); err != nil {
			return err
		}
		if err := done[0].Err(); err != nil {
			return err
		}
		text = mr.Bytes()
		return id.Disconnect(ctx)
	})
	return text, err
}
