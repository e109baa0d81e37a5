package wire

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
)

// Version is the newest version of the format that this package speaks.
const Version = 1

// Preface begins every HTTP/2 connection (RFC 9113, section 3.4).
const Preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

// A hello is an HTTP/2 SETTINGS frame with private identifiers, which other
// servers must ignore (RFC 9113, section 6.5.2). The offer and the answer have
// different identifiers, so that an echo is never taken for agreement.
const (
	settingOffer = 0xf7a0 + iota
	settingAnswer
	settingWindow
	settingMaxFields
	settingMaxStreams

	magic = 0x524c << 16 // "RL", above the version

	http2HeaderSize = 9
	settingsType    = 4
	settingSize     = 6
	maxSettings     = 32
)

// A Hello holds what one side tells the other when a connection begins.
type Hello struct {
	Version    uint16 // 0 if the peer speaks only HTTP/2
	Window     uint32 // the credit with which each stream to this side begins
	MaxFields  uint32 // this side's limit on header size
	MaxStreams uint32 // the server's limit on concurrent calls
}

// Offer returns the first bytes that a client sends.
func (h Hello) Offer() []byte { return h.append([]byte(Preface), settingOffer) }

// Answer returns the first bytes that a server sends to a client that has made an offer.
func (h Hello) Answer() []byte { return h.append(nil, settingAnswer) }

func (h Hello) append(b []byte, kind uint32) []byte {
	settings := [][2]uint32{
		{kind, magic | uint32(h.Version)},
		{settingWindow, h.Window},
		{settingMaxFields, h.MaxFields},
		{settingMaxStreams, h.MaxStreams},
	}
	b = append(b, 0, 0, byte(settingSize*len(settings)), settingsType, 0, 0, 0, 0, 0)
	for _, s := range settings {
		b = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint16(b, uint16(s[0])), s[1])
	}
	return b
}

// ReadOffer reads a client's first bytes. It returns the bytes that it read
// after the offer. If there is no offer, the Hello is zero and it returns all
// that it read.
func ReadOffer(r io.Reader) (Hello, []byte, error) { return read(r, Preface, settingOffer) }

// ReadAnswer is like [ReadOffer] for a server's first bytes.
func ReadAnswer(r io.Reader) (Hello, []byte, error) {
	h, rest, err := read(r, "", settingAnswer)
	switch {
	case h.Version > Version:
		err = fmt.Errorf("the server chose version %d of the direct protocol, although %d was offered", h.Version, Version)
	case h.Version != 0 && h.MaxStreams == 0:
		err = fmt.Errorf("the server chose version %d of the direct protocol, but allows no calls", h.Version)
	}
	return h, rest, err
}

func read(r io.Reader, preface string, kind uint16) (h Hello, rest []byte, err error) {
	b := make([]byte, 0, 512)
	have := func(n int) bool {
		if len(b) < n {
			var got int
			got, err = io.ReadAtLeast(r, b[len(b):cap(b)], n-len(b))
			b = b[:len(b)+got]
		}
		return err == nil
	}
	start := len(preface) + http2HeaderSize
	if !have(len(preface)) || !bytes.HasPrefix(b, []byte(preface)) || !have(start) {
		return Hello{}, b, err
	}
	header := b[len(preface):start]
	size := int(binary.BigEndian.Uint32(header) >> 8)
	isSettings := bytes.Equal(header[3:], []byte{settingsType, 0, 0, 0, 0, 0})
	if !isSettings || size%settingSize != 0 || size > maxSettings*settingSize || !have(start+size) {
		return Hello{}, b, err
	}
	for s := b[start : start+size]; len(s) > 0; s = s[settingSize:] {
		switch value := binary.BigEndian.Uint32(s[2:]); binary.BigEndian.Uint16(s) {
		case kind:
			if value&^0xffff == magic {
				h.Version = uint16(value)
			}
		case settingWindow:
			h.Window = value
		case settingMaxFields:
			h.MaxFields = value
		case settingMaxStreams:
			h.MaxStreams = value
		}
	}
	if h.Version == 0 {
		return Hello{}, b, nil
	}
	if h.Window == 0 {
		return Hello{}, nil, fmt.Errorf("the peer speaks version %d of the direct protocol, but gives no window", h.Version)
	}
	return h, b[start+size:], nil
}
