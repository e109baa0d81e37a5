//go:build linux

package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// patience bounds a whole connection, on both sides.
const patience = 30 * time.Second

func serve(ctx context.Context, listener *cm.ID, addr cm.Addr, text []byte) error {
	if err := listener.Bind(addr); err != nil {
		return err
	}
	if err := listener.Listen(0); err != nil {
		return err
	}
	fmt.Println("listening on", listener.LocalAddr())
	for {
		id, _, err := listener.NextRequest(ctx)
		if err != nil {
			return err
		}
		go func() {
			defer id.Close()
			if err := offer(ctx, id, text); err != nil {
				log.Printf("%v: %v", id.RemoteAddr(), err)
			}
		}()
	}
}

// offer lets one client read text until it disconnects.
func offer(ctx context.Context, id *cm.ID, text []byte) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return withQueues(id, verbs.RemoteRead, func(q queues) error {
		mr, err := q.pd.RegisterMR(text, verbs.RemoteRead)
		if err != nil {
			return err
		}
		defer mr.Close()
		where, err := binary.Append(nil, binary.BigEndian, region{mr.Addr(), mr.RKey(), uint32(len(text))})
		if err != nil {
			return err
		}
		if err := id.Accept(ctx, cm.Params{PrivateData: where, ResponderResources: 1}); err != nil {
			return err
		}
		for {
			if event, err := id.NextEvent(ctx); err != nil || event.Type == cm.EventDisconnected {
				return err
			}
		}
	})
}
